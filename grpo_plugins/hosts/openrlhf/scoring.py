"""Our rewards in the form of OpenRLHF's `reward_func`, which it calls with one response at a time."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from grpo_plugins.core.rewards import bind_reward
from grpo_plugins.errors import DataError
from grpo_plugins.rewards.reasoning import final_answer, opens_reasoning
from grpo_plugins.rewards.verl_form import score_function, with_row

_END_TOKEN = re.compile(r"<[^<>\s]+>\Z")


class Query(str):
    """Prompt and response with their special tokens, as OpenRLHF passes them. Our agent adds what a reward needs."""

    response: str
    extra_info: dict[str, Any]


def reward_function(name: str, options: Mapping[str, Any] | None = None) -> Callable[..., dict[str, Any]]:
    """An installed reward, as the `reward_func` of a file for --reward.remote_url."""
    reward = bind_reward(name, options)
    reward.check()
    score = score_function(reward, blocking=True)

    def reward_func(queries: list[str], prompts: list[str], labels: list[Any]) -> dict[str, Any]:
        response, extra_info = _response_and_row(queries[0], prompts[0])
        parts = score("", response, ground_truth(labels[0], reward.traits.needs_reference), extra_info)
        total = parts.pop("score")
        # OpenRLHF averages whatever it is given to log.
        logs = {name: value for name, value in parts.items() if not isinstance(value, str | None)}
        return {"rewards": total, "scores": parts.get("acc", total), "extra_logs": logs}

    return reward_func


def _response_and_row(query: str, prompt: str) -> tuple[str, dict[str, Any]]:
    if isinstance(query, Query):
        return query.response, query.extra_info
    if not query.startswith(prompt):
        raise DataError(
            "Cannot tell the response from its prompt, which OpenRLHF cut or the tokenizer changed. "
            "Raise --data.max_len, or use a recipe."
        )
    answer = _END_TOKEN.sub("", final_answer(query[len(prompt) :], opens_reasoning(prompt)))
    return answer, with_row(None, prompt, {}, None)


def ground_truth(label: Any, needed: bool = True) -> Any:
    """Return the ground truth, from a prepared file's `reward_model` or from a column that holds it alone."""
    truth = label.get("ground_truth") if isinstance(label, Mapping) else label
    if needed and (truth is None or truth == ""):
        raise DataError("There is no ground truth. For a file from `prepare`, pass --data.label_key reward_model.")
    return truth
