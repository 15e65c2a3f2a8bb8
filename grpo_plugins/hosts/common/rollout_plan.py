"""The one way from a rollout's rewards to its advantages, its update plan and its metrics."""

import math
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from numbers import Real
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from grpo_plugins.api.draws import derive_seed
from grpo_plugins.api.groups import Batch, Groups
from grpo_plugins.api.rows import as_numbers, blocks_by_size
from grpo_plugins.core.estimation import Estimate
from grpo_plugins.core.method import Method
from grpo_plugins.hosts.common.loss_columns import loss_columns, rows_with_signal
from grpo_plugins.hosts.common.metrics import gradient_by_solve_rate
from grpo_plugins.hosts.common.outcomes import Columns
from grpo_plugins.hosts.common.update_plan import UpdatePlan, plan_update, with_some_dead_rows


@dataclass(frozen=True)
class ScoredRows:
    """What an adapter knows of each response, in the order of the data."""

    rewards: Tensor
    group_ids: Sequence[Hashable]
    lengths: Tensor
    truncated: Any
    columns: Columns
    temperatures: Any
    """Each row's sampling temperature: None or NaN where it is not known."""
    wordings: Tensor
    trained_tokens: Tensor | None = None
    """Each row's number of trained tokens. It is given where some tokens, such as a tool's, are not trained on."""
    episode_ids: Sequence[Hashable] | None = None
    own_tokens: Tensor | None = None
    """The tokens that the model sampled. Given where they are more than the trained ones, as after rejection."""
    turns: Mapping[str, Sequence[Any]] | None = None
    """For each name, one list a row, with a value for each of its turns."""


def plan_rollout(
    method: Method, rows: ScoredRows, updates: int, drop_dead_rows: bool, step: int | None, seed: int = 0
) -> UpdatePlan:
    """Turn a rollout's rewards into its updates.

    The run's `seed`, with `step`, decides which dead rows run under `kl_row_share`.
    """
    trained = rows.lengths if rows.trained_tokens is None else rows.trained_tokens
    own = trained if rows.own_tokens is None else rows.own_tokens
    lengths = own * (trained > 0)  # a row with nothing to train on is a filler
    columns: Any = rows.columns
    if any("acc" in part.traits.columns for part in method.parts.all()):
        columns = ChainMap({"acc": rows.columns.outcome("acc", rows.rewards.tolist())}, columns)
    estimate = method.estimate(
        rows.rewards, rows.group_ids, lengths, rows.truncated, columns, rows.episode_ids, step, rows.turns
    )
    for_loss = loss_columns(method, estimate, columns, rows.lengths, rows.truncated)
    plan = plan_update(
        method, estimate, trained, updates, drop_dead_rows, rows_with_signal(method, for_loss, len(lengths))
    )
    if (share := method.config.kl_row_share) < 1:
        chance = torch.Generator().manual_seed(derive_seed("kl_row_share", seed, step))
        plan = with_some_dead_rows(plan, torch.rand(len(lengths), generator=chance) < share, share)

    pull = plan.weights * trained * estimate.advantages.abs()
    metrics = estimate.metrics | gradient_by_solve_rate(rows.rewards, estimate.groups, estimate.rewarded, pull)
    if (rewarded := estimate.rewarded).any():
        metrics["grpo/length"] = own[rewarded].double().mean().item()
        metrics["grpo/truncated_share"] = as_numbers("truncated", rows.truncated)[rewarded].mean().item()
    metrics |= _part_metrics(rows.columns, estimate.rewarded.tolist())
    return replace(plan, metrics=metrics | _draw_metrics(method, rows, estimate), columns=for_loss)


def _part_metrics(columns: Columns, rewarded: list[bool]) -> dict[str, float]:
    """The mean of each number that the reward reported, over the rows that have it."""
    parts = {name: compress(columns[name], rewarded) for name in columns if name != "score"}
    numbers = {name: [n for n in values if isinstance(n, Real) and math.isfinite(n)] for name, values in parts.items()}
    return {f"grpo/reward/{name}": fmean(values) for name, values in numbers.items() if values}


def _draw_metrics(method: Method, rows: ScoredRows, estimate: Estimate) -> dict[str, float]:
    """Compares the rows by how they were drawn."""
    metrics: dict[str, float] = {}
    scored, rewards = estimate.rewarded, rows.rewards
    if method.declares("temperatures"):
        temperatures = as_numbers("temperatures", rows.temperatures)
        known = scored & ~temperatures.isnan()
        metrics |= _means("grpo/reward_by_temperature", rewards[known], temperatures[known])
    if method.group_factor > 1 or rows.wordings.any():
        accuracies = as_numbers("acc", rows.columns.outcome("acc", rewards.tolist()))
        metrics |= _means("grpo/accuracy_by_wording", accuracies[scored], rows.wordings[scored])
        # How often the groups would have tied with the original wording alone.
        original = scored & (rows.wordings == 0)
        if blocks := blocks_by_size(estimate.groups, original.nonzero().flatten()):
            tied = torch.cat([Groups(Batch(rewards, original), rewards, block).tied for block in blocks])
            metrics["grpo/tied_share_original"] = tied.double().mean().item()
    return metrics


def _means(prefix: str, values: Tensor, keys: Tensor) -> dict[str, float]:
    return {f"{prefix}/{key:g}": values[keys == key].nanmean().item() for key in keys.unique().tolist()}
