"""Turns a reward plugin into a score function as verl calls one, which is the form that every host's adapter uses."""

from collections.abc import Callable, Mapping
from typing import Any

from grpo_plugins.api.sample import Sample
from grpo_plugins.core.rewards import Parts, Reward
from grpo_plugins.errors import DataError
from grpo_plugins.rewards.reasoning import ANSWER_KEY, ends_with_answer, final_answer

ROW_KEY = "grpo_row"
"""The key of `extra_info` under which a host gives our score functions what verl's arguments leave out."""


def with_row(extra_info: Any, prompt: Any, columns: Mapping[str, Any], response_ids: Any) -> dict[str, Any]:
    """Return `extra_info` with the row in it. `prompt` is a text, a list of messages or None."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    row = Sample("", () if messages is None else list(messages), columns, response_ids)
    return {**(extra_info if isinstance(extra_info, Mapping) else {}), ROW_KEY: row}


def plugin_arguments(solution_str: str, ground_truth: Any, extra_info: Any) -> tuple[str, Any, Sample]:
    if not isinstance(solution_str, str):
        raise DataError(f"The response must be text, not {type(solution_str).__name__}.")
    extra = dict(extra_info) if isinstance(extra_info, Mapping) else {}
    row, answer = extra.pop(ROW_KEY, Sample()), extra.pop(ANSWER_KEY, None)
    # The host's answer comes from the tokens. It holds unless a caller has rewritten the response since.
    if not (isinstance(answer, str) and ends_with_answer(solution_str, answer)):
        answer = final_answer(solution_str)
    return answer, ground_truth, Sample(solution_str, row.prompt, {**extra, **row.columns}, row.response_ids)


def score_function(reward: Reward, blocking: bool = False) -> Callable[..., Any]:
    """Return a reward as verl's score function.

    It is a coroutine function if the plugin is one, unless it must be `blocking`.
    """

    def score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any) -> Parts:
        return reward(*plugin_arguments(solution_str, ground_truth, extra_info))

    async def score_async(
        data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any
    ) -> Parts:
        return await reward.call_async(*plugin_arguments(solution_str, ground_truth, extra_info))

    function = score_async if reward.is_async and not blocking else score
    function.__name__ = reward.name
    return function
