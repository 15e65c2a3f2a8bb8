"""Reward plugins, and score functions as verl calls them, turned into TRL reward functions."""

import json
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from grpo_plugins.core.rewards import bind_reward
from grpo_plugins.errors import ConfigError, DataError, GrpoError
from grpo_plugins.hosts.trl.own_text import OwnText, own_texts
from grpo_plugins.rewards.reasoning import ANSWER_KEY
from grpo_plugins.rewards.scores import constraint_score, math_score
from grpo_plugins.rewards.verl_form import score_function, with_row

RewardFunction = Callable[..., list[float | None]]
PLUGIN_THREADS = 32
logger = logging.getLogger("grpo_plugins.trl")


def reward_function(
    score: str | Callable[..., Any],
    name: str | None = None,
    threads: int | None = None,
    *,
    options: Mapping[str, Any] | None = None,
) -> RewardFunction:
    """Make a reward function for TRL.

    `score` names an installed reward, or is a function `(data_source, solution_str, ground_truth, extra_info)`.

    That returns a number, or a dict with a `score`, whose other keys become columns that plugins and dynamic sampling
    can read. By default, a function is called from one thread and an installed reward from many `threads`.
    """
    if isinstance(score, str):
        plugin = bind_reward(score, options)
        plugin.check()
        threads = threads or PLUGIN_THREADS
        function = _costing_one_row(score_function(plugin, blocking=True))
        return _for_trl(function, name or score, threads, True, plugin.traits.needs_reference)
    if options:
        raise ConfigError("reward_function takes options only with the name of an installed reward.")
    return _for_trl(score, name or getattr(score, "__name__", "reward"), threads or 1, shows_row=False)


def _for_trl(
    score: Callable[..., Any], name: str, threads: int, shows_row: bool, needs_reference: bool = True
) -> RewardFunction:
    def reward(completions: list, log_extra: Callable[[str, list], None], **columns: Any) -> list[float | None]:
        count = len(completions)
        per_row = {key: each for key, each in columns.items() if isinstance(each, list) and len(each) == count}

        def score_one(number: int, own: OwnText, truth: Any) -> Mapping:
            row = {key: values[number] for key, values in per_row.items()}
            extra = row.pop("extra_info", None)
            if own.answer is not None:
                extra = {**(extra or {}), ANSWER_KEY: own.answer}
            if shows_row:
                extra = with_row(extra, row.get("prompts"), row, row.get("completion_ids"))
            source = row.get("data_source")
            result = score(data_source=source, solution_str=own.text, ground_truth=truth, extra_info=extra)
            return result if isinstance(result, Mapping) else {"score": result}

        truths = _ground_truths(columns, needs_reference) or [None] * count
        rows = (range(count), own_texts(completions, log_extra, columns), truths)
        with ThreadPoolExecutor(threads) as pool:
            results = list((map if threads == 1 else pool.map)(score_one, *rows))
        if any("score" not in result for result in results):
            raise DataError(f"{name} returned a dict with no 'score'.")
        for column in sorted({key for result in results for key in result} - {"score"}):
            log_extra(column, [result.get(column) for result in results])
        return [result["score"] for result in results]

    reward.__name__ = name
    return reward


def _costing_one_row(score: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a score function so that an error costs only its row.

    TRL would end the run at the first error, such as that of a judge which did not answer.
    """

    def guarded(**arguments: Any) -> Any:
        try:
            return score(**arguments)
        except GrpoError:
            raise
        except Exception as error:
            logger.warning("%s left a response unscored: %s: %s", score.__name__, type(error).__name__, error)
            return None

    return guarded


def _ground_truths(columns: Mapping[str, Any], needed: bool) -> list[Any] | None:
    if "reward_model" in columns:
        return [entry["ground_truth"] for entry in columns["reward_model"]]
    if "instruction_id_list" in columns and "kwargs" in columns:
        pairs = zip(columns["instruction_id_list"], columns["kwargs"], strict=True)
        return [json.dumps({"instruction_id_list": ids, "kwargs": arguments}) for ids, arguments in pairs]
    if "answer" in columns or not needed:
        return columns.get("answer")
    raise DataError(
        "The reward needs the column reward_model, which `grpo-plugins prepare` writes, or answer, "
        "or instruction_id_list and kwargs."
    )


# Each comparison runs in another process, so threads overlap them.
math_reward = _for_trl(math_score, "math_reward", PLUGIN_THREADS, shows_row=True)
constraint_reward = _for_trl(constraint_score, "constraint_reward", 1, shows_row=True)
