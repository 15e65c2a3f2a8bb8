"""How every adapter reads a rollout's results, and when it gives up on them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from grpo_plugins.api.draws import Messages
from grpo_plugins.api.groups import TIE_SPREAD
from grpo_plugins.core.config import DynamicSampling
from grpo_plugins.errors import DataError, GrpoError, suggest

Row = Mapping[str, Any]
UNSCORED = "the reward was None or NaN"


def column_of(rows: Sequence[Any], name: str) -> list[Any] | None:
    """Return each row's value of a column, or None if no row has it."""
    if any(isinstance(row, Mapping) and name in row for row in rows):
        return [row.get(name) if isinstance(row, Mapping) else None for row in rows]
    return None


def as_messages(prompt: Any) -> Messages:
    """Return a prompt as messages, since TRL and OpenRLHF also take plain text."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def prompt_columns(row: Row) -> Row:
    """What a sampler sees of a data row: its columns, and the keys of its `extra_info`."""
    extra = row.get("extra_info")
    return {**extra, **row} if isinstance(extra, Mapping) else row


class Columns(Mapping[str, Sequence[Any]]):
    """The columns of a rollout's rows.

    A column comes from the reward function's results, else from the data set, else from its `extra_info`.

    `data` is each response's data row, or a function that fetches one of their columns.
    """

    def __init__(self, reported: Sequence[Row], data: Sequence[Row] | Callable[[str], Any]) -> None:
        self._reported = reported
        self._data = data if callable(data) else partial(column_of, data)

    def __getitem__(self, name: str) -> Sequence[Any]:
        values = column_of(self._reported, name)
        if values is None:
            values = self._data(name)
        if values is None:
            values = column_of(self._data("extra_info") or [], name)
        if values is None:
            raise KeyError(name)
        return values

    def __iter__(self) -> Iterator[str]:
        return iter({name: None for row in self._reported for name in row})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def outcome(self, metric: str, rewards: Sequence[float | None]) -> Sequence[Any]:
        """Each row's value of a metric that dynamic sampling may filter on."""
        if metric == "reward":
            return rewards
        if metric == "acc":
            return [accuracy(row.get("acc"), reward) for row, reward in zip(self._reported, rewards, strict=True)]
        if metric not in self:
            raise DataError(f"The reward function reports no {metric!r}. {suggest(metric, {'reward', 'acc', *self})}")
        return self[metric]


def accuracy(reported: float | None, reward: Any) -> Any:
    """Return a row's `acc`: the one that the reward function reported, or else its reward."""
    return reward if reported is None else reported


def tied_at(values: Sequence[float | None]) -> float | None:
    """The value at which dynamic sampling drops a group, or None if it keeps it. NaN if no row has a value."""
    known = [float(value) for value in values if value is not None and not math.isnan(value)]
    if not known:
        return math.nan
    return known[0] if max(known) - min(known) < TIE_SPREAD else None


def unfilled_batch(dynamic: DynamicSampling, ties: Sequence[float], mixed: int, needed: int) -> GrpoError:
    """The error for when dynamic sampling has no prompts left to try. `ties` has `tied_at` of each dropped group."""
    levels = Counter("failed" if math.isnan(value) else f"tied at {value:g}" for value in ties)
    common = ", ".join(f"{count} {level}" for level, count in levels.most_common(3))
    return GrpoError(
        f"Dynamic sampling stopped after {math.ceil((len(ties) + mixed) / needed)} rounds: of {len(ties) + mixed} "
        f"prompts, {mixed} had mixed {dynamic.metric} and {needed} are needed ({common}). The prompts are too hard or "
        "too easy for this model, or the reward is constant. Check the reward, add data, or raise "
        "grpo.dynamic_sampling.max_rounds."
    )


def stop_if_most_failed(failures: Counter[str], draws: int) -> None:
    if 2 * failures.total() > draws:
        cause = failures.most_common(1)[0][0]
        raise GrpoError(f"{failures.total()} of {draws} samples failed. The most common cause: {cause}")
