"""Score functions, as verl calls them, turned into TRL reward functions."""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from grpo_plugins.errors import DataError
from grpo_plugins.hosts.trl.own_text import OwnText, own_texts
from grpo_plugins.rewards.reasoning import ANSWER_KEY
from grpo_plugins.rewards.scores import constraint_score, math_score

RewardFunction = Callable[..., list[float | None]]


def reward_function(score: Callable[..., Any], name: str | None = None, threads: int | None = 1) -> RewardFunction:
    """`score(data_source, solution_str, ground_truth, extra_info)` returns a number, or a dict with a `score`.

    The dict's other keys become columns that plugins and dynamic sampling can read.
    """

    def reward(completions: list, log_extra: Callable[[str, list], None], **columns: Any) -> list[float | None]:
        absent = [None] * len(completions)

        def score_one(own: OwnText, truth: Any, source: Any, extra: Any) -> Mapping:
            if own.answer is not None:
                extra = {**(extra or {}), ANSWER_KEY: own.answer}
            result = score(data_source=source, solution_str=own.text, ground_truth=truth, extra_info=extra)
            return result if isinstance(result, Mapping) else {"score": result}

        optional = [columns.get(name, absent) for name in ("data_source", "extra_info")]
        per_row = (own_texts(completions, log_extra, columns), _ground_truths(columns), *optional)
        with ThreadPoolExecutor(threads) as pool:
            results = list((map if threads == 1 else pool.map)(score_one, *per_row))
        if any("score" not in result for result in results):
            raise DataError(f"{reward.__name__} returned a dict with no 'score'.")
        for column in sorted({key for result in results for key in result} - {"score"}):
            log_extra(column, [result.get(column) for result in results])
        return [result["score"] for result in results]

    reward.__name__ = name or getattr(score, "__name__", "reward")
    return reward


def _ground_truths(columns: Mapping[str, Any]) -> list[Any]:
    if "reward_model" in columns:
        return [entry["ground_truth"] for entry in columns["reward_model"]]
    if "instruction_id_list" in columns and "kwargs" in columns:
        pairs = zip(columns["instruction_id_list"], columns["kwargs"], strict=True)
        return [json.dumps({"instruction_id_list": ids, "kwargs": arguments}) for ids, arguments in pairs]
    if "answer" in columns:
        return columns["answer"]
    raise DataError(
        "The reward needs the column reward_model, which `grpo-plugins prepare` writes, or answer, "
        "or instruction_id_list and kwargs."
    )


# Each comparison runs in another process, so threads overlap them.
math_reward = reward_function(math_score, "math_reward", threads=None)
constraint_reward = reward_function(constraint_score, "constraint_reward")
