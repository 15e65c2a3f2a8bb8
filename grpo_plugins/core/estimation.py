"""Rewards to advantages: drops unusable rows, then runs each plugin once per distinct group size."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_plugins.api.groups import TIE_SPREAD, Batch, Groups
from grpo_plugins.api.rows import blocks_by_size
from grpo_plugins.core.plugin_state import storable
from grpo_plugins.core.registry import Bound
from grpo_plugins.errors import DataError, PluginError


@dataclass(frozen=True)
class Estimate:
    """One entry per row, on the CPU."""

    values: Tensor
    """What the last plugin returned, as float64. 0 on rows that are not scored."""
    scored: Tensor
    """False on filler, rejected, unscored and dropped rows, which leave the baseline and the loss's denominators."""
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

    @property
    def advantages(self) -> Tensor:
        """0 on muted rows too, so that they have no policy gradient even if their weight is kept."""
        return self.values.masked_fill(self.muted, 0.0)


def estimate(
    stages: Sequence[Bound],
    batch: Batch,
    groups: Tensor,
    episodes: Tensor | None = None,
    advantage_stages: Sequence[Bound] = (),
    state: Mapping[str, dict[str, Any]] | None = None,
) -> Estimate:
    """Apply the stages in order. An episode with several rows is one sample: its last row stands for it."""
    stand_in = torch.arange(len(groups))
    scored = batch.scored
    if episodes is not None:
        last = torch.zeros_like(episodes).scatter_reduce_(0, episodes[scored], stand_in[scored], "amax")
        stand_in = torch.where(scored, last[episodes], stand_in)
        _refuse_lost_rewards(batch.rewards, scored, stand_in)
        batch.scored = scored & (stand_in == torch.arange(len(groups)))

    sampled = blocks = blocks_by_size(groups, batch.scored.nonzero().flatten())
    values, kept_state = batch.rewards, {}
    for number, stage in enumerate([*stages, *advantage_stages]):
        batch.holds_advantages = number >= len(stages)
        result, before = torch.zeros_like(values), (state or {}).get(stage.name, {})
        for rows in blocks:
            # Every call starts from the last step's state, so the number of group sizes cannot matter.
            given = Groups(batch, values, rows, copy.deepcopy(before))
            result[rows] = _checked(stage, stage(given), rows)
            kept_state[stage.name] = storable(stage.name, given.state)
        values = result
        if (batch.scored & batch.dropped).any():
            batch.scored = batch.scored & ~batch.dropped
            blocks = blocks_by_size(groups, batch.scored.nonzero().flatten())
    values = values.masked_fill(~batch.scored, 0.0)

    batch.holds_advantages = False
    for rows in sampled:
        _report_ties(Groups(batch, batch.rewards, rows), values[rows])
    reports = {name: torch.cat(parts) for name, parts in batch.reports.items()}
    metrics = {f"grpo/{name}": report.mean().item() for name, report in reports.items() if len(report)}
    metrics["grpo/unscored_rows"] = float(batch.rewards.isnan().sum())
    dropped, columns = batch.dropped[stand_in], {name: column[stand_in] for name, column in batch.put.items()}
    if dropped.any():
        metrics["grpo/dropped_share"] = float(dropped.sum() / scored.sum())
    return Estimate(
        values[stand_in], scored & ~dropped, batch.muted[stand_in], groups, metrics, scored, columns, kept_state
    )


def _refuse_lost_rewards(rewards: Tensor, scored: Tensor, last: Tensor) -> None:
    """An episode's earlier rows may repeat the reward of its `last` row, or have 0. Any other would be dropped."""
    lost = scored & (rewards != 0) & ((rewards - rewards[last]).abs() >= TIE_SPREAD)
    if lost.any():
        row = int(lost.nonzero()[0])
        raise DataError(
            f"Rows {row} and {int(last[row])} are one episode, but have the rewards {rewards[row]:g} and "
            f"{rewards[last[row]]:g}, and an estimator sees only one. Give each of its rows the episode's total."
        )


def _checked(stage: Bound, result: object, rows: Tensor) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != rows.shape:
        got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise PluginError(f"{stage.name} must return a tensor of shape {list(rows.shape)}, but returned {got}.")
    if (bad := ~result.isfinite()).any():
        raise PluginError(f"{stage.name} returned {result[bad][0].item()} for row {int(rows[bad][0])}.")
    return result.double()


def _report_ties(raw: Groups, advantages: Tensor) -> None:
    raw.report("reward", raw.rewards)
    raw.report("group_std", raw.population_std)
    raw.report("tied_share", raw.tied)
    raw.report("all_right_share", raw.tied & (raw.mean >= 1))
    raw.report("all_wrong_share", raw.tied & (raw.mean <= 0))
    raw.report("tied_with_signal_share", (advantages != 0).any(1, keepdim=True)[raw.tied])
