"""What an estimator or shaper sees: dense groups of rewards."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo_plugins.api.record import Record
from grpo_plugins.api.rows import as_numbers, check_count
from grpo_plugins.api.turns import Turns, adds_up
from grpo_plugins.errors import ConfigError, DataError, PluginError

TIE_SPREAD = 1e-6
"""Rewards closer than this are equal: the difference is float32 rounding, which a z-score would blow up."""


@dataclass
class Batch:
    """Everything known about one rollout's rows, and what plugins hand back besides their result."""

    rewards: Tensor
    scored: Tensor
    lengths: Tensor | None = None
    truncated: Tensor | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    response_budget: int | None = None
    step: int | None = None
    turn_lists: Mapping[str, Any] = field(default_factory=dict)
    episodes: Tensor | None = None
    """The number of each row's episode, where one may have several rows."""

    def __post_init__(self) -> None:
        self.turns = Turns(self.turn_lists, self.rewards, self.episodes)
        self.muted = torch.zeros_like(self.scored)
        self.dropped = torch.zeros_like(self.scored)
        self.put: dict[str, Tensor] = {}
        self.hints: dict[int, str] = {}
        self.holds_advantages = False
        self.reports: dict[str, list[Tensor]] = defaultdict(list)
        self._columns: dict[str, Tensor | np.ndarray] = {}

    def column(self, name: str) -> Tensor | np.ndarray:
        if name in self.put:
            return self.put[name]
        if name not in self._columns:
            try:
                values = self.columns[name]
            except KeyError:
                if name == "acc":  # the reward stands for it, as it does on every host
                    return self.rewards
                raise DataError(f"A plugin needs the column {name!r}, which was not given.") from None
            check_count(f"The column {name!r}", len(values), len(self.rewards))
            numeric = isinstance(values, Tensor) or all(
                value is None or isinstance(value, int | float | np.number | np.bool_) for value in values
            )
            self._columns[name] = as_numbers(name, values) if numeric else np.fromiter(values, dtype=object)
        return self._columns[name]


class Groups(Record):
    """Groups of one size. Tensors are `[groups, size]`, or `[groups, 1]` for statistics; numbers are float64.

    Filler, rejected and unscored rows are already gone, so formulas need no masks. In an advantage shaper,
    `rewards` holds the advantages.
    """

    def __init__(self, batch: Batch, values: Tensor, rows: Tensor, state: dict[str, Any] | None = None) -> None:
        self._batch, self._values, self._rows, self._step = batch, values, rows, batch.step
        self.state: dict[str, Any] = {} if state is None else state
        """The plugin's own numbers as the last step left them. Edit it in place, from statistics of the whole batch."""
        rewards = values[rows]
        self._low = rewards.amin(1, keepdim=True)
        self._spread = rewards.amax(1, keepdim=True) - self._low
        # Advantages have no natural scale, so only equal ones tie.
        self.tied: Tensor = self._spread == 0 if batch.holds_advantages else self._spread < TIE_SPREAD
        self.rewards: Tensor = torch.where(self.tied, self._low, rewards)
        self.size: int = rows.shape[1]

    @cached_property
    def mean(self) -> Tensor:
        """Each group's mean reward. On a tie it equals the reward exactly."""
        return self._low + (self.rewards - self._low).mean(1, keepdim=True)

    @cached_property
    def centered(self) -> Tensor:
        """Reward minus mean. Exactly 0 on a tie, and for a member at the mean, so that its sign is not noise."""
        centered = self.rewards - self.mean
        return centered.masked_fill(centered.abs() < 1e-7 * self._spread, 0.0)

    @cached_property
    def sample_std(self) -> Tensor:
        """Each group's std with the divisor size - 1. A group of one gets 0."""
        return (self.centered.square().sum(1, keepdim=True) / max(self.size - 1, 1)).sqrt()

    @cached_property
    def population_std(self) -> Tensor:
        return self.centered.square().mean(1, keepdim=True).sqrt()

    @property
    def raw_rewards(self) -> Tensor:
        """The rewards before any shaper."""
        return self._batch.rewards[self._rows]

    @property
    def batch_rewards(self) -> Tensor:
        """`[scored rows]`: the rewards of the whole batch, groups of other sizes included."""
        return self.batch("rewards")

    @property
    def lengths(self) -> Tensor:
        """How many tokens the model sampled for each response, over all its turns. A tool's do not count."""
        return self._given("lengths")[self._rows]

    @property
    def truncated(self) -> Tensor:
        """Whether the response was cut off at the budget."""
        return self._given("truncated")[self._rows]

    @property
    def response_budget(self) -> int:
        """The most tokens that a response may have."""
        if self._batch.response_budget is None:
            raise ConfigError("A plugin needs the response budget: pass response_budget= when you build the Method.")
        return self._batch.response_budget

    @property
    def turn_mask(self) -> Tensor:
        """`[groups, size, turns]`: True for an episode's turns, and False for the padding after them."""
        turns = self._batch.turns
        turns.were_read = True
        mask = turns.mask[turns.episodes[self._rows]]
        if (empty := ~mask.any(2)).any():
            raise DataError(f"Row {int(self._rows[empty][0])} has a reward, but no turn.")
        return mask

    def turns(self, name: str) -> Tensor:
        """`[groups, size, turns]`: each turn's number, padded with 0. Keys come as numbers, equal where the keys are.

        An episode's `reward`s add up to its reward, since what the shapers changed is added to its last turn.
        """
        mask, turns = self.turn_mask, self._batch.turns
        values = turns.table(name)[turns.episodes[self._rows]]
        if (missing := ~values.isfinite().all(2)).any():
            raise DataError(f"A turn of row {int(self._rows[missing][0])} has no {name!r}, or one that is not finite.")
        if name != "reward":
            return values
        if (off := ~adds_up(values, self.raw_rewards)).any():
            raise DataError(
                f"Row {int(self._rows[off][0])} has the reward {self.raw_rewards[off][0]:g}, but those of its turns "
                f"add up to {values[off][0].sum():g}. Put the outcome's reward on the last turn, and score the total."
            )
        shaping = 0.0 if self._batch.holds_advantages else (self._values[self._rows] - self.raw_rewards)[..., None]
        return values + shaping * (torch.arange(mask.shape[2]) == mask.sum(2, keepdim=True) - 1)

    def column(self, name: str, allow_missing: bool = False) -> Any:
        """What an earlier plugin `put`, or a data or reward column: a tensor, or a NumPy array unless it is numbers.

        A row with no number stops the run, or with `allow_missing` is NaN.
        """
        return self._column(name, self._rows, allow_missing)

    def batch(self, name: str) -> Any:
        """`[scored rows]`: `rewards`, `raw_rewards`, `lengths`, `truncated` or a column, over the whole batch."""
        rows = self._batch.scored.nonzero().flatten()
        if name in ("rewards", "raw_rewards"):
            return (self._values if name == "rewards" else self._batch.rewards)[rows]
        if name in ("lengths", "truncated"):
            return self._given(name)[rows]
        return self._column(name, rows)

    def put(self, name: str, values: Tensor) -> None:
        """Give later plugins, and the loss, a column with one number per row. Rows that get none have 0."""
        values = torch.as_tensor(values).detach().double()
        if values.shape not in ((), self._rows.shape, (len(self._rows), 1)) or not values.isfinite().all():
            raise PluginError(f"put({name!r}) takes finite numbers of shape {list(self._rows.shape)}, or one a group.")
        column = self._batch.put.setdefault(name, torch.zeros_like(self._batch.rewards))
        column[self._rows] = values

    def hint(self, texts: Sequence[Sequence[str]]) -> None:
        """Give each row a text that only the teacher sees, at the end of the prompt's last user message."""
        given = np.array(texts, dtype=object)
        if given.shape != self._rows.shape or not all(isinstance(text, str) for text in given.flat):
            raise PluginError(f'hint() takes texts of shape {list(self._rows.shape)}. Give "" to a row that has none.')
        for row, text in zip(self._rows.flatten().tolist(), given.flat, strict=True):
            self._batch.hints[row] = self._batch.hints.get(row, "") + text

    def drop(self, rows: Tensor) -> None:
        """Take these rows out of every later plugin's groups, and out of the loss and its denominators."""
        self._batch.dropped[self._chosen("drop", rows)] = True

    def require(self, valid: Tensor, need: str) -> None:
        """Refuse rewards outside a formula's domain. `need` is a clause such as "maxrl needs rewards of 0 or more"."""
        if (outside := ~valid.expand_as(self._rows)).any():
            row = int(self._rows[outside].min())
            value, raw = self._values[row].item(), self._batch.rewards[row].item()
            shaped = f", which an earlier plugin made from {raw:.9g}" if value != raw else ""
            raise DataError(f"{need}, but row {row} has {value:.9g}{shaped}.")

    def mute(self, rows: Tensor) -> None:
        """Give these rows weight 0 in the loss. Their rewards stay in the baseline."""
        self._batch.muted[self._chosen("mute", rows)] = True

    def report(self, name: str, values: Tensor) -> None:
        """Log the mean of `values`, over groups of every size, as `grpo/<name>`."""
        self._batch.reports[name].append(torch.as_tensor(values).double().flatten())

    def _chosen(self, call: str, mask: Tensor) -> Tensor:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:  # numbers would be taken for row numbers
            raise PluginError(f"{call}() takes a tensor of True and False, such as groups.tied.")
        return self._rows[mask.expand_as(self._rows)]

    def _column(self, name: str, rows: Tensor, allow_missing: bool = False) -> Any:
        column = self._batch.column(name)
        if not isinstance(column, Tensor):
            return column[rows.numpy()]
        values = column[rows]
        if not allow_missing and values.isnan().any():
            raise DataError(f"Row {int(rows[values.isnan()][0])} has no value in the column {name!r}.")
        return values

    def _given(self, name: str) -> Tensor:
        if (values := getattr(self._batch, name)) is None:
            raise DataError(f"A plugin needs `{name}`, which was not given.")
        return values
