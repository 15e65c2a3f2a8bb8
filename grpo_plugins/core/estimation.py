"""Rewards to advantages: drops unusable rows, then runs each plugin once per distinct group size."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from grpo_plugins.api.groups import TIE_SPREAD, Batch, Groups
from grpo_plugins.api.rows import blocks_by_size
from grpo_plugins.api.traits import EstimatorTraits
from grpo_plugins.api.turns import Turns
from grpo_plugins.core.plugin_state import storable
from grpo_plugins.core.registry import Bound
from grpo_plugins.errors import ConfigError, DataError, PluginError


@dataclass(frozen=True)
class Estimate:
    """The advantages of one rollout, and what goes with them. Each tensor has one entry per row, on the CPU."""

    values: Tensor
    """What the last plugin returned, as float64, or its mean over the row's turns. 0 on rows that are not scored."""
    scored: Tensor
    """The rows that count in the baseline and the loss's denominators: not filler, rejected, unscored or dropped."""
    muted: Tensor
    """Rows whose reward stays in the baseline, but which get weight 0."""
    groups: Tensor
    """The group's number, in order of first appearance."""
    metrics: dict[str, float]
    rewarded: Tensor
    """The `scored` rows, and those that a plugin dropped."""
    columns: dict[str, Tensor]
    """What the plugins `put`."""
    state: dict[str, dict[str, Any]]
    """What each plugin left in its state."""
    turns: Turns
    turn_values: Tensor | None = None
    """`[rows, most turns]`, if the estimator gave each turn its own advantage."""
    hints: list[str] = field(default_factory=list)
    """What the teacher is shown beside each row's prompt. The list is empty if no plugin gives hints."""
    set_aside_by: dict[int, str] = field(default_factory=dict)
    """For each muted or dropped row, the plugin that did it."""

    @property
    def advantages(self) -> Tensor:
        """Each row's advantage. Muted rows have 0, so they have no policy gradient even if their weight is kept."""
        return self.values.masked_fill(self.muted, 0.0)

    @property
    def per_turn(self) -> Tensor:
        """`[rows, most turns]`: the advantage of each of a row's turns, padded with 0."""
        values = self.values[:, None] if self.turn_values is None else self.turn_values
        return torch.where(self.turns.row_mask & ~self.muted[:, None], values, 0.0)

    @property
    def has_signal(self) -> Tensor:
        """The rows in which some turn's value is not 0."""
        return self.values != 0 if self.turn_values is None else self.turn_values.any(1)


def estimate(
    stages: Sequence[Bound],
    batch: Batch,
    groups: Tensor,
    advantage_stages: Sequence[Bound] = (),
    state: Mapping[str, dict[str, Any]] | None = None,
) -> Estimate:
    """Apply the stages in order. An episode with several rows is one sample: its last row stands for it."""
    stand_in = torch.arange(len(groups))
    scored, episodes = batch.scored, batch.episodes
    if episodes is not None:
        last = torch.zeros_like(episodes).scatter_reduce_(0, episodes[scored], stand_in[scored], "amax")
        stand_in = torch.where(scored, last[episodes], stand_in)
        _refuse_lost_rewards(batch.rewards, scored, stand_in)
        batch.scored = scored & (stand_in == torch.arange(len(groups)))

    sampled = blocks = blocks_by_size(groups, batch.scored.nonzero().flatten())
    values, kept_state, set_aside_by = batch.rewards, {}, dict[int, str]()
    by_turn: list[tuple[Tensor, Tensor]] = []
    for number, stage in enumerate([*stages, *advantage_stages]):
        if by_turn:
            raise ConfigError(
                f"{stages[-1].name} gives each turn an advantage, and the advantage shaper {stage.name} takes one for "
                "each episode. Take it out of grpo.advantage_shapers."
            )
        batch.holds_advantages = number >= len(stages)
        result, before = torch.zeros_like(values), (state or {}).get(stage.name, {})
        for rows in blocks:
            # Every call starts from the last step's state, so the number of group sizes cannot matter.
            given = Groups(batch, values, rows, copy.deepcopy(before))
            returned = checked(stage, stage(given), given, rows)
            if returned.ndim == 3:
                by_turn.append((rows, returned))
                returned = returned.sum(2) / given.turn_mask.sum(2)
            result[rows] = returned
            kept_state[stage.name] = storable(stage.name, given.state)
        values = result
        set_aside = (batch.muted | batch.dropped)[stand_in].nonzero().flatten().tolist()
        set_aside_by = dict.fromkeys(set_aside, stage.name) | set_aside_by
        if (batch.scored & batch.dropped).any():
            batch.scored = batch.scored & ~batch.dropped
            blocks = blocks_by_size(groups, batch.scored.nonzero().flatten())
    values = values.masked_fill(~batch.scored, 0.0)
    row_values, turn_values, has_signal = values[stand_in], None, values != 0
    if by_turn:
        table = _turn_table(batch, values, by_turn)
        turn_values = batch.turns.by_row(table) * scored[:, None]
        row_values, has_signal = (
            turn_values.sum(1) / batch.turns.counts.clamp(min=1),
            table.any(1)[batch.turns.episodes],
        )

    batch.holds_advantages = False
    for rows in sampled:
        _report_ties(Groups(batch, batch.rewards, rows), has_signal[rows])
    reports = {name: torch.cat(parts) for name, parts in batch.reports.items()}
    metrics = {f"grpo/{name}": report.mean().item() for name, report in reports.items() if len(report)}
    metrics["grpo/unscored_rows"] = float(batch.rewards.isnan().sum())
    dropped, columns = batch.dropped[stand_in], {name: column[stand_in] for name, column in batch.put.items()}
    if dropped.any():
        metrics["grpo/dropped_share"] = float(dropped.sum() / scored.sum())
    kept, muted = scored & ~dropped, batch.muted[stand_in]
    hints = [batch.hints.get(row, "") for row in stand_in.tolist()] if batch.hints else []
    return Estimate(
        row_values,
        kept,
        muted,
        groups,
        metrics,
        scored,
        columns,
        kept_state,
        batch.turns,
        turn_values,
        hints,
        set_aside_by,
    )


def reads_turns(stage: Bound, response_budget: int | None) -> bool:
    """Whether an estimator or a shaper looks at the turns. It is called once, on a made-up group, to find out."""
    size = max(2, getattr(stage.traits, "min_group_size", 1))
    rewards, ones = torch.arange(size).clamp(max=1).double(), torch.ones(size, dtype=torch.float64)
    batch = Batch(rewards, ones > 0, ones, ones < 0, defaultdict(lambda: [1] * size), response_budget, step=1)
    with suppress(Exception):  # the made-up group need not suit it
        stage(Groups(batch, rewards, torch.arange(size)[None]))
    return batch.turns.were_read


def _turn_table(batch: Batch, values: Tensor, by_turn: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Return the advantages as `[episodes, turns]`.

    Where the estimator gave an episode one value, each turn gets it.
    """
    turns, scored = batch.turns, batch.scored
    table = torch.zeros(turns.mask.shape, dtype=torch.float64)
    table[turns.episodes[scored]] = values[scored, None]
    for rows, returned in by_turn:
        table[turns.episodes[rows]] = returned * scored[rows][..., None]
    return table * turns.mask


def _refuse_lost_rewards(rewards: Tensor, scored: Tensor, last: Tensor) -> None:
    """Refuse a reward that would be lost.

    An episode's earlier rows must repeat the reward of its `last` row, or have 0.
    """
    lost = scored & (rewards != 0) & ((rewards - rewards[last]).abs() >= TIE_SPREAD)
    if lost.any():
        row = int(lost.nonzero()[0])
        raise DataError(
            f"Rows {row} and {int(last[row])} are one episode, but have the rewards {rewards[row]:g} and "
            f"{rewards[last[row]]:g}, and this estimator sees only one. Give each of its rows the episode's total, "
            "or use an estimator for turns, such as turn_return."
        )


def checked(stage: Bound, result: object, groups: Groups, rows: Tensor) -> Tensor:
    """What a plugin returned, as float64. An estimator may give a value to each turn; its padding becomes 0."""
    per_turn = isinstance(result, Tensor) and result.ndim == 3 and isinstance(stage.traits, EstimatorTraits)
    shape = groups.turn_mask.shape if per_turn else rows.shape
    if not isinstance(result, Tensor) or result.shape != shape:
        got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise PluginError(f"{stage.name} must return a tensor of shape {list(shape)}, but returned {got}.")
    if per_turn:
        result = result.masked_fill(~groups.turn_mask, 0)
    if (bad := ~result.isfinite()).any():
        row = rows[bad.any(2) if per_turn else bad][0]
        raise PluginError(f"{stage.name} returned {result[bad][0].item()} for row {int(row)}.")
    return result.double()


def _report_ties(raw: Groups, has_signal: Tensor) -> None:
    raw.report("reward", raw.rewards)
    raw.report("group_std", raw.population_std)
    raw.report("tied_share", raw.tied)
    raw.report("all_right_share", raw.tied & (raw.mean >= 1))
    raw.report("all_wrong_share", raw.tied & (raw.mean <= 0))
    raw.report("tied_with_signal_share", has_signal.any(1, keepdim=True)[raw.tied])
