"""The checks for estimators and shapers."""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from grpo_plugins.api.groups import Batch, Groups
from grpo_plugins.api.rows import blocks_by_size
from grpo_plugins.core.estimation import checked, estimate
from grpo_plugins.core.plugin_state import storable
from grpo_plugins.errors import ConfigError, DataError, PluginError
from grpo_plugins.testing.suite import Columns, Fault, Suite, close, expect

LEVELS = [(0.0, 1.0), (0.0, 0.1, 0.3, 0.7, 1.0), (-1.0, 1.0)]
EXTREME_LEVELS = [(0.5, 0.50001), (1e7, 1e7 + 1), (-1e9, 0.0, 1e9)]
BUDGET = 32768
REWARD_SHARES = ((1.0,), (0.25, 0.75), (0.5, 0.0, 0.5))
"""How an episode of one, two or three turns earns its reward."""
MOST_TURNS = len(REWARD_SHARES)


@dataclass(frozen=True)
class Row:
    group: int
    reward: float
    length: int


class ExampleTurns(Mapping[str, list]):
    """Episodes of uneven numbers of turns, which follow from each row's length. Any name has values."""

    def __init__(self, rows: list[Row], examples: Mapping[str, Sequence[Any]]) -> None:
        self._rows, self._examples = rows, examples

    def __getitem__(self, name: str) -> list:
        shares = [REWARD_SHARES[row.length % MOST_TURNS] for row in self._rows]
        if name == "reward":
            return [[row.reward * share for share in each] for row, each in zip(self._rows, shares, strict=True)]
        values = self._examples.get(name, (1, 2, 3))
        return [[values[turn * len(each) % len(values)] for turn in range(len(each))] for each in shares]

    def __iter__(self) -> Iterator[str]:
        return iter(["reward"])

    def __len__(self) -> int:
        return 1


def _results(per_turn: Tensor, batch: Batch) -> Tensor:
    """Return the results to compare, a column for each row.

    It has the row's mean value; 1 if muted and 2 if dropped; what was put; and each turn's value.
    """
    per_turn = torch.where(batch.turns.row_mask & ~batch.dropped[:, None], per_turn, 0.0)
    means, turns = per_turn.sum(1) / batch.turns.counts, per_turn.T if batch.turns.were_read else ()
    return torch.stack([means, batch.muted + 2.0 * batch.dropped, *batch.put.values(), *turns])


def _by_reward(rows: list[Row], results: Tensor) -> Tensor:
    each = sorted((row.group, row.reward, *found) for row, found in zip(rows, results.T.tolist(), strict=True))
    return torch.tensor(each, dtype=torch.float64)


class ShaperChecks(Suite):
    CHECKS = (*Suite.CHECKS, "ties", "small_groups", "extremes", "row_order", "other_groups", "state")
    ARGUMENTS = ("groups",)
    columns_follow_rewards = False
    """Whether a column has an example per response, as a part of the reward does, and not one per prompt."""

    def runs(self) -> None:
        for levels in self.domain:
            self.apply(self.mixed(levels))

    def repeatable(self) -> None:
        rows = self.mixed(self.domain[0])
        expect(
            torch.equal(self.apply(rows), self.apply(rows)),
            "two calls on the same rewards differ. Keep no state between calls, and draw no random numbers.",
        )

    def declarations(self) -> None:
        super().declarations()
        rows = self.mixed(self.domain[0])
        batch = self.batch(rows)
        estimate([self.watched], batch, torch.tensor([row.group for row in rows]))
        declared = getattr(self.traits, "hints", False)
        expect(declared or not batch.hints, "it calls groups.hint. Only a shaper with @declare(hints=True) may.")
        expect(batch.hints or not declared, "it never calls groups.hint. Remove hints=True.")

    def ties(self) -> None:
        for levels in self.domain:
            for case, rows in (("all rewards", self.tied(levels)), ("all lengths", self.even(levels))):
                self.survives(rows, f"Here {case} in a group are equal. Guard the divisor, as with torch.where.")

    def small_groups(self) -> None:
        for levels in self.domain:
            self.survives(
                self.mixed(levels, small=(1, 1, 2, 2, 3)),
                "Here some groups have 1 to 3 rows, as failed samples leave them. Handle a small groups.size.",
            )

    def extremes(self) -> None:
        for levels in [] if self.own_levels else EXTREME_LEVELS:
            if not self.refusal(levels):
                self.survives(
                    self.mixed(levels), f"Here rewards are {levels}. Bound it, or refuse them with groups.require."
                )

    def row_order(self) -> None:
        for levels in self.domain:
            rows = self.mixed(levels)
            order = random.Random(0).sample(range(len(rows)), len(rows))
            shuffled, straight = self.apply([rows[n] for n in order]), self.apply(rows)[:, order]
            if straight[1].any():  # it may choose among equal rewards, so only the results for each reward must agree
                shuffled, straight = (_by_reward([rows[n] for n in order], each) for each in (shuffled, straight))
            expect(
                close(shuffled, straight),
                "shuffling the rows changes their results. Use no positions, and give equal rows equal values.",
            )

    def other_groups(self) -> None:
        for levels in self.domain:
            rows = self.mixed(levels)
            batch = self.batch(rows)
            alone = torch.zeros(batch.turns.mask.shape, dtype=torch.float64)
            for block in blocks_by_size(torch.tensor([row.group for row in rows]), torch.arange(len(rows))):
                for group in block.split(1):
                    given = Groups(batch, batch.rewards, group)
                    alone[group] = checked(self.part, self.watched(given), given, group).view(*group.shape, -1)
            expect(
                close(_results(alone, batch), self.apply(rows)),
                "a group's result depends on which others have its size. Reduce with (dim=1, keepdim=True), and "
                "take batch statistics from groups.batch_rewards or groups.batch().",
            )

    def state(self) -> None:
        rows = self.mixed(self.domain[0])
        batch, state = self.batch(rows), dict[str, Any]()
        for _ in range(2):  # from an empty state, and from a used one
            blocks = blocks_by_size(torch.tensor([row.group for row in rows]), torch.arange(len(rows)))
            calls = [Groups(batch, batch.rewards, block, copy.deepcopy(state)) for block in blocks]
            for groups in calls:
                self.watched(groups)
            state, *others = (storable(self.part.name, groups.state) for groups in calls)
            expect(
                all(other == state for other in others),
                "it is called once per group size, and each call leaves another state. Update it from groups.batch().",
            )

    @cached_property
    def domain(self) -> list[tuple[float, ...]]:
        """The reward levels that the plugin does not refuse."""
        refusals = {levels: self.refusal(levels) for levels in ([self.own_levels] if self.own_levels else LEVELS)}
        accepted = [levels for levels, refusal in refusals.items() if not refusal]
        expect(accepted, f"it refuses all rewards tried. Pass rewards=[its levels]. {next(iter(refusals.values()))}")
        return accepted

    def refusal(self, levels: Sequence[float]) -> str | None:
        try:
            self.apply(self.mixed(levels))
        except (DataError, ConfigError) as error:
            return str(error)
        except (PluginError, Fault):  # not a refusal; the check that needs these rewards reports it
            pass
        return None

    def survives(self, rows: list[Row], advice: str) -> None:
        try:
            values = self.apply(rows)[0]
        except Exception as error:
            raise Fault(f"{self._explain(error)} {advice}") from None
        expect(values.float().isfinite().all(), f"it returned {values.abs().max():g}, too much for float32. {advice}")

    @property
    def size(self) -> int:
        return max(8, 2 * getattr(self.traits, "min_group_size", 1))

    def mixed(self, levels: Sequence[float], small: Sequence[int] = ()) -> list[Row]:
        """Groups that hold the lowest and the highest level, and unequal lengths, where they have room."""
        rng, rows = random.Random(0), []
        for group, size in enumerate([*small, *[self.size] * 4, self.size + 1, 8 * self.size]):
            # Group by group, the higher levels go from rare to common.
            weights = [(1 + 2 * (group % 4)) ** n / 4**n for n in range(len(levels))]
            rewards = [*rng.sample([levels[0], levels[-1]], 2), *rng.choices(levels, weights, k=size)]
            lengths = [1 + group, BUDGET, *(rng.randint(1, BUDGET) for _ in range(size))]
            rows += [Row(group, rewards[n], lengths[n]) for n in range(size)]
        return rows

    def even(self, levels: Sequence[float]) -> list[Row]:
        return [replace(row, length=100) for row in self.mixed(levels)]

    def tied(self, levels: Sequence[float]) -> list[Row]:
        return [replace(row, reward=levels[row.group % len(levels)]) for row in self.mixed(levels)]

    def batch(self, rows: list[Row]) -> Batch:
        rewards = torch.tensor([row.reward for row in rows], dtype=torch.float64)
        lengths = torch.tensor([row.length for row in rows], dtype=torch.float64)
        self._columns: Columns = self.columns([row.group for row in rows])
        for name in self.traits.columns if self.columns_follow_rewards else ():
            examples = sorted(self.examples[name])
            ranks = (rewards - rewards.min()) / (rewards.max() - rewards.min()) * (len(examples) - 1)
            self._columns.content[name] = [examples[rank] for rank in ranks.nan_to_num().round().long().tolist()]
        turns = ExampleTurns(rows, self.examples)
        return Batch(rewards, lengths > 0, lengths, lengths == BUDGET, self._columns, BUDGET, None, turns)

    def apply(self, rows: list[Row], more_padding: int = 0) -> Tensor:
        batch = self.batch(rows)
        batch.turns.width += more_padding
        found = estimate([self.watched], batch, torch.tensor([row.group for row in rows]))
        self.reads_turns = batch.turns.were_read
        return _results(found.values[:, None] if found.turn_values is None else found.turn_values, batch)

    def inputs(self, *arguments: Any) -> dict[str, Any]:
        names = ("rewards", "tied", "mean", "centered", "sample_std", "population_std")
        return {f"groups.{name}": getattr(arguments[0], name) for name in names} | {"a column": self._columns.content}


class EstimatorChecks(ShaperChecks):
    CHECKS = (*ShaperChecks.CHECKS, "direction", "learns_from_ties", "min_group_size", "padding")

    def direction(self) -> None:
        rows = self.even(self.domain[0])
        rewards, groups = torch.tensor([[row.reward, row.group] for row in rows], dtype=torch.float64).T
        advantages = self.apply(rows)[0]
        slopes = torch.stack(
            [((rewards - rewards[groups == g].mean()) * advantages)[groups == g].sum() for g in groups.unique()]
        )
        expect(
            slopes.min() > -1e-9 * slopes.max() and slopes.max() > 1e-12,
            "at equal lengths, higher rewards do not get higher advantages. Check the sign.",
        )

    def learns_from_ties(self) -> None:
        if self.traits.learns_from_ties:
            signal = any(self.apply(self.tied(levels))[0].any() for levels in self.domain)
            expect(signal, "every tied group got 0. Remove learns_from_ties, which rules out dynamic sampling.")
            return
        for levels in self.domain:
            tied, alone = self.apply(self.tied(levels))[0], self.apply(self.mixed(levels, small=(1, 1)))[0][:2]
            if self.reads_turns:  # episodes with equal rewards may still differ turn by turn
                return
            for what, advantages in (("tied group", tied), ("group of one", alone)):
                expect(
                    not advantages.any(),
                    f"a {what} got the advantage {advantages[advantages.abs().argmax()]:g}. Return exactly 0 there, "
                    "as groups.centered does, or add @declare(learns_from_ties=True).",
                )

    def padding(self) -> None:
        rows = self.mixed(self.domain[0])
        expect(
            close(self.apply(rows, more_padding=2), self.apply(rows)),
            "its results depend on how far the turns are padded. Count and pick turns with groups.turn_mask.",
        )

    def min_group_size(self) -> None:
        least, (low, *_, high) = self.traits.min_group_size, self.domain[0]

        def signal(size: int) -> bool:
            rows = [Row(n, high if m < n else low, 100) for n in range(size + 1) for m in range(size)]
            others = [replace(row, group=row.group + size + 1) for row in self.mixed(self.domain[0])]
            return bool(self.apply(rows + others)[0][: len(rows)].any())

        if least > 1:
            expect(not signal(least - 1), f"a group of {least - 1} got a signal. Lower min_group_size.")
            expect(signal(least), f"no group of {least} got a signal. Raise min_group_size.")
