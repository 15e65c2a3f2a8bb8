"""Every installed reward under its own name, for verl's `reward.custom_reward_function`.

Its `path` is `pkg://grpo_plugins.rewards.scores`, and its `reward_kwargs` are the reward's options. Imports have
private names here, so that none stands in a reward's way.
"""

import inspect as _inspect
from collections.abc import Callable
from typing import Any

from grpo_plugins.core import registry as _registry
from grpo_plugins.core import rewards as _rewards
from grpo_plugins.rewards import verified as _verified
from grpo_plugins.rewards import verl_form as _verl_form

_VERLS_OWN_ARGUMENTS = ("reward_router_address", "reward_model_tokenizer")


def math_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None, **_: Any
) -> dict[str, float]:
    """The reward `math`."""
    return _verified.math(*_verl_form.plugin_arguments(solution_str, ground_truth, extra_info))


def constraint_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None, **_: Any
) -> dict[str, float]:
    """The reward `constraints`."""
    return _verified.constraints(*_verl_form.plugin_arguments(solution_str, ground_truth, extra_info))


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("__") or name not in _registry.installed().names("reward"):
        raise AttributeError(f"No installed reward is called {name!r}. `grpo-plugins list` shows those that are.")

    def score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **given: Any) -> Any:
        options = {key: value for key, value in given.items() if key not in _VERLS_OWN_ARGUMENTS}
        reward = _rewards.bind_reward(name, options, "reward_kwargs")
        return _verl_form.score_function(reward)(data_source, solution_str, ground_truth, extra_info)

    async def score_async(*arguments: Any, **given: Any) -> Any:
        return await score(*arguments, **given)

    score.__name__ = score_async.__name__ = name
    is_async = _inspect.iscoroutinefunction(_registry.installed().get("reward", name).function)
    return score_async if is_async else score
