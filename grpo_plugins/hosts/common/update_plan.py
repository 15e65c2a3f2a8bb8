"""The driver's plan for one rollout: which rows form each optimiser step, and with what weight.

Membership and weights are settled on the whole batch before any row is dropped or sent to a rank. So the gradient
cannot depend on micro-batches, world size or skipping.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from grpo_plugins.api.rows import as_lengths
from grpo_plugins.core.estimation import Estimate
from grpo_plugins.core.method import Method


@dataclass(frozen=True)
class MiniBatch:
    rows: Tensor
    """The rows to run. It may be empty; the optimiser still takes its step."""
    tokens: int
    """Trained tokens in the whole mini-batch, skipped rows included."""
    size: int
    """Scored rows in the whole mini-batch, skipped ones included."""


@dataclass(frozen=True)
class UpdatePlan:
    estimate: Estimate
    mini_batches: list[MiniBatch]
    weights: Tensor
    """`[rows]`: each row's weight in the loss of its own mini-batch."""
    has_signal: Tensor
    """The rows that are not dead."""
    metrics: dict[str, float] = field(default_factory=dict)
    columns: dict[str, list[Tensor]] = field(default_factory=dict)
    """What the loss reads: for each row, one number per response token."""

    def rows(self, first_mini_batch: int = 0) -> Tensor:
        """The rows to run, from that mini-batch on."""
        later = [mini_batch.rows for mini_batch in self.mini_batches[first_mini_batch:]]
        return torch.cat([torch.zeros(0, dtype=torch.long), *later])


def plan_update(
    method: Method, estimate: Estimate, lengths: Tensor, updates: int, drop_dead_rows: bool, live: Tensor | None = None
) -> UpdatePlan:
    """Deal whole groups, in order of appearance and as evenly as possible, into `updates` mini-batches.

    A row is dead if the advantage of all its turns is 0, unless it is among the `live` ones.
    """
    groups, scored, episodes = estimate.groups, estimate.scored, estimate.turns.episodes
    trained = as_lengths(lengths, len(groups)) * (scored & ~estimate.muted)
    mini_batch_of_row = groups * updates // (int(groups.max()) + 1)
    sizes = mini_batch_of_row.bincount(minlength=updates).tolist()
    has_signal = estimate.has_signal if live is None else live | estimate.has_signal
    weights, mini_batches = torch.zeros_like(trained), []
    for members in mini_batch_of_row.argsort(stable=True).split(sizes):
        weights[members] = method.weights(trained[members], groups[members], scored[members], episodes[members])
        run = weights[members] > 0
        if drop_dead_rows:
            run &= has_signal[members]
        mini_batches.append(MiniBatch(members[run], int(trained[members].sum()), int(scored[members].sum())))
    return UpdatePlan(estimate, mini_batches, weights, has_signal)


def with_some_dead_rows(plan: UpdatePlan, drawn: Tensor, share: float) -> UpdatePlan:
    """Return the plan with only the `drawn` dead rows.

    Each was drawn with the chance `share`, so its weight is divided by that.

    The denominators stay those of the whole mini-batch, so the expected gradient does not change.
    """
    weights = torch.where(plan.has_signal, plan.weights, plan.weights * drawn / share)
    mini_batches = [replace(batch, rows=batch.rows[weights[batch.rows] > 0]) for batch in plan.mini_batches]
    return replace(plan, mini_batches=mini_batches, weights=weights)
