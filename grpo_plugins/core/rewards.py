"""Looks a reward up by name, binds it to its options, and calls it."""

import asyncio
import inspect
import os
import threading
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any, SupportsFloat

from grpo_plugins.api.options import option_values, validate
from grpo_plugins.api.sample import Sample
from grpo_plugins.api.traits import RewardTraits, traits_of
from grpo_plugins.core.registry import Bound, Plugin, installed
from grpo_plugins.errors import DataError, PluginError, raise_all

Parts = dict[str, Any]
"""A reward's result: `score`, which is None for an unscored row, and whatever else the reward reports."""
_RELEASED_NAMES = {"math_score": "math", "constraint_score": "constraints"}


class Reward:
    """A reward plugin with validated options. Any thread may call it."""

    def __init__(self, part: Bound[RewardTraits]) -> None:
        self._part = part
        self.name, self.options, self.traits = part.name, part.options, part.traits
        self.is_async = inspect.iscoroutinefunction(part.function)

    @cached_property
    def takes_sample(self) -> bool:
        parameters = inspect.signature(self._part.function).parameters.values()
        return sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters) > 2

    def check(self) -> None:
        """Raise GrpoError if the reward cannot run on this machine."""
        if self.traits.check:
            self.traits.check(self.options)

    def check_reference(self, reference: Any) -> None:
        if self.traits.check_reference:
            self.traits.check_reference(reference)
        elif self.traits.needs_reference and (reference is None or (isinstance(reference, str) and not reference)):
            raise DataError(f"There is no reference, and the reward {self.name} needs one.")

    def __call__(self, response: str, reference: Any, sample: Sample | None = None) -> Parts:
        if self.is_async:
            call = self.call_async(response, reference, sample)
            return asyncio.run_coroutine_threadsafe(call, _event_loop()).result()
        return self._as_parts(self._start(response, reference, sample))

    async def call_async(self, response: str, reference: Any, sample: Sample | None = None) -> Parts:
        if not self.is_async:
            return await asyncio.to_thread(self, response, reference, sample)
        return self._as_parts(await self._start(response, reference, sample))

    def _start(self, response: str, reference: Any, sample: Sample | None) -> Any:
        if not self.takes_sample:
            return self._part(response, reference)
        sample = sample or Sample(response)
        if missing := [name for name in self.traits.columns if name not in sample.columns]:
            raise DataError(f"The reward {self.name} reads the column {missing[0]!r}, which the data does not have.")
        return self._part(response, reference, sample)

    def _as_parts(self, result: Any) -> Parts:
        parts = dict(result) if isinstance(result, Mapping) else {"score": result}
        if "score" not in parts:
            raise PluginError(f"The reward {self.name} returned the parts {list(parts)}. Add their total as 'score'.")
        score = parts["score"]
        if not isinstance(score, SupportsFloat | None):
            raise PluginError(f"The reward {self.name} gave the score {score!r:.80}, which is not a number.")
        return parts | {"score": None if score is None else float(score)}


def plugin_name(name: str) -> str:
    """The reward that a function of `grpo_plugins.rewards.scores` stands for."""
    return _RELEASED_NAMES.get(name, name)


def bind_reward(name: str, options: Mapping[str, Any] | None = None, key: str = "options") -> Reward:
    """Look a reward up, and validate its options. `key` is where the user wrote the options, for an error to name."""
    plugin = installed().get("reward", plugin_name(name))
    problems: list[str] = []
    checked = validate(plugin.options, dict(options or {}), key, problems)
    raise_all(problems)
    assert checked is not None
    return _bound(plugin, option_values(checked))


def reward_with_defaults(name: str) -> Reward:
    """Bind a reward to its defaults, only to read its traits. An option that has no default is None."""
    plugin = installed().get("reward", name)
    fields = plugin.options.model_fields.values()
    return _bound(plugin, {str(field.alias): None if field.is_required() else field.default for field in fields})


def _bound(plugin: Plugin, options: dict[str, Any]) -> Reward:
    traits: Any = traits_of("reward", plugin.function, options)
    return Reward(Bound(plugin.name, plugin.function, options, traits))


_LOOP_LOCK = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all of a process's calls, since a plugin's clients and locks work on one loop only."""
    with _LOOP_LOCK:
        return _running_loop(os.getpid())  # a fork has no threads, and needs its own


@cache
def _running_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
