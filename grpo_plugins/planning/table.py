"""Reads a table with a row for each prompt, or for each bin of prompts: a solve rate, or a count out of n."""

import math
import re
from array import array
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from grpo_plugins.data.columns import Column, plain_name, quoted
from grpo_plugins.data.sources import Record
from grpo_plugins.errors import DataError
from grpo_plugins.planning.cells import count, rate
from grpo_plugins.planning.other_rows import without_pandas_header, without_summaries
from grpo_plugins.planning.settings import DUMP_OPTIONS, PlanSettings
from grpo_plugins.planning.solve_rates import SolveRates

UNNAMED = "value"
_PERCENT_UNIT = re.compile(r"_?[(\[]?(%|percent(age)?|pct)[)\]]?$")
_RATE_ENDING = re.compile(r"(solve|pass|success)_?rates?$")
# A rate may have been rounded to two decimals.
_ROUNDING = 0.00501
# Published tables have a few rates from runs that lost a sample.
_MOST_IMPOSSIBLE = 0.01


class _RateColumn(Column):
    """A column of rates, which may have a model's name in front or a unit behind: `llama8b_solve_rate`, `Pass (%)`."""

    def matches(self, header: Iterable[str]) -> list[str]:
        bare = [(name, _PERCENT_UNIT.sub("", plain_name(name))) for name in header]
        found = [name for name, plain in bare if plain in self.names or _RATE_ENDING.search(plain)]
        return found or [name for name, plain in bare if plain in self.last_resort]


def _counted(*nouns: str) -> tuple[str, ...]:
    return tuple(form.format(noun) for noun in nouns for form in ("{}", "n_{}", "num_{}", "{}_count"))


_RATE = _RateColumn(
    ("solve_rate", "accuracy", "acc", "pass@1"), "--rate-column", ("rate", "rates", "p", UNNAMED), required=False
)
_RIGHT = Column(
    _counted("right", "correct", "solved", "successes", "success", "passed"), "--right-column", ("k", "c"), False
)
_TRIES = Column(_counted("tries", "rollouts", "samples", "attempts", "trials"), "--tries-column", ("n", "total"), False)
_PROMPTS = Column((*_counted("prompts", "problems"), "frequency"), "--prompts-column", required=False)
_VAGUE_COUNT = Column(("count", "counts"), required=False)


def table_columns(settings: PlanSettings) -> dict[str, Column]:
    """Return the columns to look for, by role.

    Naming the rates or the counts rules out the other, and an empty name rules out its own column.
    """
    choices = {
        "rate": (_RATE, "" if settings.right_column else settings.rate_column),
        "right": (_RIGHT, "" if settings.rate_column else settings.right_column),
        "tries": (_TRIES, settings.tries_column),
        "prompts": (_PROMPTS, settings.prompts_column),
        "count": (_VAGUE_COUNT, "" if settings.rate_column or settings.right_column else None),
    }
    return {role: column.named(name) for role, (column, name) in choices.items() if name != ""}


def read_table(header: list[str], records: Iterable[Record], settings: PlanSettings) -> SolveRates:
    settings.refuse(DUMP_OPTIONS, "a table of solve rates or counts")
    names = _choose_columns(header, settings)
    # Most tables repeat a few rows of numbers.
    read = lru_cache(maxsize=4096, typed=True)(partial(_read_row, names, settings))
    columns, numbers, missing = list(names.values()), array("d"), 0
    notes: list[str] = []
    if header == [UNNAMED]:
        records = without_pandas_header(records, UNNAMED)
    for place, values in without_summaries(records, notes):
        try:
            row = read(*map(values.get, columns))
        except TypeError as error:  # The cache cannot hash it.
            raise DataError(f"{place}: one of {quoted(columns)} holds a list or an object, not a number.") from error
        except DataError as error:
            raise DataError(f"{place}: {error}") from error
        if row:
            numbers.extend(row)
        elif settings.skip_missing:
            missing += 1
        else:
            raise DataError(f"{place}: a value is missing in {quoted(columns)}. Fill it in, or pass --skip-missing.")
    rates, prompts, tries = np.asarray(numbers).reshape(-1, 3).T
    _check_whole_columns(names, rates, tries, settings)
    source = ", ".join(f"{role} from {name.strip()!r}" for role, name in names.items())
    if missing:
        notes.append(f"Rows left out for a missing value: {missing:,}.")
    return SolveRates(source, rates, prompts, tries if "tries" in names or settings.tries else None, notes)


def _choose_columns(header: list[str], settings: PlanSettings) -> dict[str, str]:
    names = {role: name for role, column in table_columns(settings).items() if (name := column.find(header))}
    if (vague := names.pop("count", None)) and vague not in names.values():
        if "rate" in names or "right" in names:
            raise DataError(
                f"The column {vague!r} could count tries or prompts. Name it with --tries-column or --prompts-column; "
                "if it is neither, name the --rate-column or --right-column."
            )
        names["right"] = vague
    chosen = {role for role in names if getattr(settings, f"{role}_column")}
    taken = {names[role] for role in chosen}
    if len(taken) < len(chosen):
        raise DataError("Two options name the same column.")
    names = {role: name for role, name in names.items() if role in chosen or name not in taken}
    if "rate" not in names and "right" not in names:
        raise DataError(
            f"No column holds solve rates or counts of right answers; the columns are {quoted(header)}. "
            "Name one with --rate-column or --right-column."
        )
    if "right" in names and "tries" not in names and not settings.tries:
        other = f", or --rate-column {names['rate']!r}" if "rate" in names else ""
        raise DataError(f"{names['right']!r} is a count out of how many tries? Pass --tries or --tries-column{other}.")
    if "rate" not in names:
        settings.refuse(("percent",), "counts")
    return names


def _read_row(names: dict[str, str], settings: PlanSettings, *cells: Any) -> tuple[float, float, float] | None:
    """The rate, the number of prompts and the tries (0 if unknown); None if a value is missing."""
    found = {}
    if name := names.get("rate"):  # It is the first cell.
        found["rate"] = rate(cells[0], name, settings.percent or _in_percent(name))
        if len(cells) == 1:
            return None if math.isnan(found["rate"]) else (found["rate"], 1, settings.tries or 0)
    for (role, name), cell in zip(names.items(), cells, strict=True):
        if role != "rate":
            found[role] = count(cell, name, often_thousands=role == "prompts")
    if math.isnan(sum(found.values())):
        return None
    tries = found.get("tries", settings.tries or 0)
    if settings.tries and tries != settings.tries:
        raise DataError(f"--tries is {settings.tries}, but {names['tries']!r} is {tries:.0f}.")
    if (right := found.get("right")) is not None:
        if right > tries:
            raise DataError(f"{right:.0f} right of {tries:.0f} tries is impossible.")
        if "rate" in found and abs(found["rate"] * tries - right) > _ROUNDING * tries:
            raise DataError(
                f"{names['rate']!r} is {found['rate']:g}, but {right:.0f} of {tries:.0f} are right. "
                "Choose with --rate-column or --right-column."
            )
        found["rate"] = right / max(tries, 1)
    return found["rate"], found.get("prompts", 1), tries


@lru_cache
def _in_percent(name: str) -> bool:
    return bool(_PERCENT_UNIT.search(plain_name(name)))


def _check_whole_columns(names: dict[str, str], rates: np.ndarray, tries: np.ndarray, settings: PlanSettings) -> None:
    if not settings.tries_column and plain_name(names.get("tries", "")) in _TRIES.last_resort:
        gaps = np.diff(rates if "rate" in names else rates * tries)
        evenly_spaced = len(gaps) > 2 and gaps.all() and np.ptp(gaps) <= 2 * _ROUNDING
        if evenly_spaced and 2 * len(np.unique(tries)) > len(tries):
            raise DataError(
                f"The rows look like a histogram's bins, so {names['tries']!r} could count tries or prompts. "
                "Name it with --tries-column or --prompts-column."
            )
    if "tries" in names and len(tries) > 2 and 0 < tries[-1] == tries[:-1].sum() and np.ptp(tries[:-1]) == 0:
        raise DataError(f"The last row's {names['tries']!r} is the sum of the others. Delete it, or label it Total.")
    name = names.get("rate", "")
    if _in_percent(name) and not settings.percent and 0 < rates.max(initial=0) <= 0.01:
        raise DataError(f"{name!r} is named as percentages, but none is above 1. Pass --percent, or rename the column.")
    impossible = abs(rates * tries - np.round(rates * tries)) > _ROUNDING * tries
    if impossible.sum() > _MOST_IMPOSSIBLE * len(rates):
        raise DataError(
            f"{name!r} has rates that its tries cannot give, such as {rates[impossible][0]:g} from "
            f"{tries[impossible][0]:.0f}. Correct --tries or --tries-column ('' for none)."
        )
