"""Reads what verl writes to `trainer.rollout_data_dir` and `trainer.validation_data_dir`: a row for each output."""

import math
import re
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from grpo_plugins.data.columns import Column, quoted
from grpo_plugins.data.sources import Record
from grpo_plugins.errors import DataError
from grpo_plugins.planning.cells import number
from grpo_plugins.planning.settings import TABLE_OPTIONS, PlanSettings
from grpo_plugins.planning.solve_rates import SolveRates

# The V1 trainer's key: the prompt's uid, the draw's number and the output's number.
_KEY = re.compile(r"(.+)_(\d{1,9})_(\d{1,9})")
_PADDING_UID = re.compile(r"pad[0-9a-f]{32}")
# As in verl's validation, `acc` decides what is right if the reward function reports it.
_OUTCOME = Column(("acc",), "--score-column", ("score",))
# With this many groups and no tie, the ties were probably filtered out.
_GROUPS_THAT_SHOULD_TIE = 20


def dump_columns(settings: PlanSettings) -> list[Column]:
    names = "uid", "input", "gts", "step", "score", "acc", settings.score_column
    return [Column((name,), required=False) for name in names if name]


def is_dump(values: dict[str, Any]) -> bool:
    return "score" in values and ("uid" in values or "input" in values)


def read_dump(records: Iterable[Record], settings: PlanSettings) -> SolveRates:
    """Read the solve rates of a dump.

    A group is one prompt at one step. Steps are never pooled, since the policy changes between them.
    """
    settings.refuse((*TABLE_OPTIONS, "tries"), "a rollout dump")
    column, rows, steps = _read_rows(records, settings)
    rows = rows[np.lexsort((rows[:, 2], rows[:, 1], rows[:, 0]))]
    # An episode of several outputs is one try, and its last output has its reward.
    rows = rows[np.append((rows[1:, :2] != rows[:-1, :2]).any(axis=1), True)]
    unscored = np.isnan(rows[:, 3])
    if unscored.all():
        raise DataError(f"No rollout has a value for {column!r}. Name another --score-column.")
    groups, _, _, outcomes, scores = rows[~unscored].T
    if settings.threshold is None and not any(np.isin(outcomes, (wrong, 1)).all() for wrong in (0, -1)):
        raise DataError(
            f"{column!r} is neither 0/1 nor -1/1: it runs from {outcomes.min():g} to {outcomes.max():g}. "
            "Pass --threshold with the least that counts as right, or a --score-column."
        )
    threshold = 1 if settings.threshold is None else settings.threshold
    _, starts, tries = np.unique(groups, return_index=True, return_counts=True)
    # verl sums scores in float32, where 0.7 is slightly below 0.7.
    right = np.add.reduceat(outcomes >= threshold - 1e-6 * abs(threshold), starts, dtype=np.int64)

    notes = [f"Rollouts left out for having no {column!r}: {unscored.sum():,}."] if unscored.any() else []
    if len(steps) > 1:
        notes.append(
            f"Steps {min(steps):.0f} to {max(steps):.0f} are averaged, and a prompt counts once for each step that "
            "drew it. Narrow them with --from-step and --to-step."
        )
    tied = ((right == 0) | (right == tries))[tries > 1]
    equal = (np.minimum.reduceat(scores, starts) == np.maximum.reduceat(scores, starts))[tries > 1]
    if (tied & ~equal).any():
        notes.append(
            f"The table counts right and wrong only. {tied.mean():.1%} of the logged groups are tied in that "
            f"sense, but {equal.mean():.1%} have equal scores, and only those give no gradient."
        )
    if len(tied) >= _GROUPS_THAT_SHOULD_TIE and not tied.any():
        notes.append(
            "No logged group is tied. If the run used dynamic sampling, its dump lacks the groups that it "
            "dropped and the tied shares here are too low: plan from a validation dump instead."
        )
    source = f"a rollout dump, right where {column!r} is at least {threshold:g}"
    return SolveRates(source, right / tries, np.ones(len(tries)), tries, notes)


def _read_rows(records: Iterable[Record], settings: PlanSettings) -> tuple[str, np.ndarray, set[float]]:
    """The outcome's column; each output's group, draw, number, outcome and score; and the steps that were read."""
    column, numbers = "", array("d")
    groups: dict[tuple[float | None, Any], int] = {}
    for row, (place, values) in enumerate(records):
        try:
            if not is_dump(values):
                raise DataError(f"a rollout has a score and an input or uid, not {quoted(list(values))}.")
            column = column or str(_OUTCOME.named(settings.score_column or None).find(values))
            if key := _KEY.fullmatch(uid := str(values.get("uid") or "")):
                prompt, draw, output = key[1], int(key[2]), int(key[3])
            else:
                # The legacy trainer names no group. The answer tells apart prompts that differ only in an image.
                prompt, draw, output = uid or str(hash(f"{values.get('input')}\0{values.get('gts')}")), -1 - row, 0
            step = number(values.get("step"), "step")
            if settings.wants_step(step) and not _PADDING_UID.fullmatch(prompt):
                group = groups.setdefault((None if math.isnan(step) else step, prompt), len(groups))
                outcome, score = number(values.get(column), column), number(values["score"], "score")
                numbers.extend((group, draw, output, outcome, score))
        except DataError as error:
            raise DataError(f"{place}: {error}") from error
    if not numbers:
        raise DataError("There are no rollouts to read. Check the files, and any --from-step or --to-step.")
    return column, np.asarray(numbers).reshape(-1, 5), {step for step, _ in groups if step is not None}
