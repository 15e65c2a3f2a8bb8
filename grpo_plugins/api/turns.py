"""Lays the turns of a batch's episodes out as padded tables, with one line for each episode."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo_plugins.api.rows import check_count
from grpo_plugins.errors import DataError

EXACT_IN_FLOAT64 = 2**53


class Turns:
    """The turns of a batch.

    `lists` has, for each name, one list a row. An episode's turns are those of its rows, in their order.

    Nothing is read from `lists` until a plugin asks. With no lists, each row is one turn.
    """

    def __init__(self, lists: Mapping[str, Sequence[Any]], rewards: Tensor, episodes: Tensor | None = None) -> None:
        self._lists, self._rewards = lists, rewards
        self.episodes = torch.arange(len(rewards)) if episodes is None else episodes
        """Each row's line in the tables."""
        self.were_read = False
        self._tables: dict[str, Tensor] = {}

    @cached_property
    def counts(self) -> Tensor:
        """`[rows]`: how many turns each row has."""
        if (first := next(iter(self._lists), None)) is None:
            return torch.ones_like(self.episodes)
        return torch.tensor([len(values) for values in self._rows_of(first)], dtype=torch.long)

    @cached_property
    def episode_counts(self) -> Tensor:
        return torch.zeros_like(self.counts).index_add_(0, self.episodes, self.counts)

    @cached_property
    def width(self) -> int:
        return int(self.episode_counts.max())

    @cached_property
    def mask(self) -> Tensor:
        return torch.arange(self.width) < self.episode_counts[:, None]

    @cached_property
    def row_mask(self) -> Tensor:
        """`[rows, the most turns of a row]`: True for a row's turns, and False for the padding after them."""
        return torch.arange(int(self.counts.max())) < self.counts[:, None]

    def table(self, name: str) -> Tensor:
        """Return the turns' values by episode.

        Numbers stay, keys are numbered from 1, a missing value is NaN and the padding 0.
        """
        if name not in self._tables:
            self._tables[name] = torch.zeros(self.mask.shape, dtype=torch.float64)
            self._tables[name][self._places] = self._values(name)
        return self._tables[name]

    def by_row(self, table: Tensor) -> Tensor:
        """A table's values, in the shape of `row_mask`."""
        return table.new_zeros(self.row_mask.shape).masked_scatter(self.row_mask, table[self._places])

    def with_totals(self, scored: Tensor) -> Tensor:
        """The rows' rewards, with the episode's total wherever each of its rows had only its own turns' share."""
        rewards, episodes = self._rewards, self.episodes
        if "reward" not in self._lists:
            _refuse_repeated_totals(rewards[scored], episodes[scored])
        table = self.table("reward")
        others = scored & ~adds_up(self.by_row(table), rewards)
        return torch.where(scored & ~torch.isin(episodes, episodes[others]), table.sum(1)[episodes], rewards)

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """The line and the position of every turn, row after row."""
        lines = self.episodes.repeat_interleave(self.counts)
        positions = torch.empty_like(lines)
        positions[lines.argsort(stable=True)] = self.mask.nonzero()[:, 1]
        return lines, positions

    def _values(self, name: str) -> Tensor:
        if name == "reward" and name not in self._lists:  # a row's reward is earned by its last turn
            is_last = torch.arange(self.row_mask.shape[1]) == self.counts[:, None] - 1
            return (self._rewards.nan_to_num()[:, None] * is_last)[self.row_mask]
        rows = self._rows_of(name)
        for row, (values, count) in enumerate(zip(rows, self.counts.tolist(), strict=True)):
            if len(values) != count:
                raise DataError(f"Row {row} has {count} turns, but {len(values)} values of their {name!r}.")
        flat = [_plain(value) for values in rows for value in values]
        if keys := [value for value in flat if not _is_number(value)]:
            if name == "reward":
                raise DataError(f"A turn's reward must be a number, not {keys[0]!r:.60}.")
            codes: dict[Hashable, int] = {}
            flat = [None if value is None else codes.setdefault(value, len(codes) + 1) for value in flat]
        return torch.from_numpy(np.array(flat, dtype=np.float64))

    def _rows_of(self, name: str) -> list[Any]:
        try:
            rows = [() if values is None else values for values in self._lists[name]]
        except KeyError:
            raise DataError(f"A plugin needs each turn's {name!r}: pass turns={{{name!r}: [a list a row]}}.") from None
        check_count(f"turns[{name!r}]", len(rows), len(self.episodes))
        if wrong := [values for values in rows if not is_list(values)]:
            raise DataError(f"turns[{name!r}] must hold one list a row, but holds {wrong[0]!r:.60}.")
        return rows


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def adds_up(parts: Tensor, totals: Tensor) -> Tensor:
    """Whether the last dimension sums to `totals`, which a host may have stored in float32."""
    return (parts.sum(-1) - totals).abs() <= 1e-6 * (1 + parts.abs().sum(-1))


def _refuse_repeated_totals(rewards: Tensor, episodes: Tensor) -> None:
    means = (episodes.bincount(rewards) / episodes.bincount())[episodes]
    if torch.allclose(rewards, means) and rewards[episodes.bincount()[episodes] > 1].any():
        raise DataError(
            "Each episode has one reward on all its rows, which may be its total or what each turn earned. "
            "Say which, with turns={'reward': [a list a row]}."
        )


def _plain(value: Any) -> Any:
    """Convert a turn's value to one that can be hashed and compared."""
    if value is None or isinstance(value, str | float | int):
        return value
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return frozenset((key, _plain(each)) for key, each in value.items())
    if isinstance(value, set):
        return frozenset(value)
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _is_number(value: Any) -> bool:
    """Whether a value is a number rather than a key.

    A huge integer, such as a hash, is a key: rounding could make two of them equal.
    """
    if value is None or isinstance(value, float):
        return True
    return abs(int(value)) <= EXACT_IN_FLOAT64 if isinstance(value, Integral) else isinstance(value, Real)
