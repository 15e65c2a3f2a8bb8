from typing import Literal

import torch
from torch import Tensor

from grpo_plugins import TIE_SPREAD, Fraction, Groups, NonNegative, declare
from grpo_plugins.estimators.turn_return import returns_to_go


@declare(min_group_size=2, divides_by_std=lambda options: options["std"] != "none", without_std={"std": "none"})
def gigpo(
    groups: Groups,
    *,
    gamma: Fraction = 0.95,
    weight: NonNegative = 1.0,
    std: Literal["sample", "none"] = "sample",
    eps: NonNegative = 1e-6,
) -> Tensor:
    """A_t = z(the episode's reward) + weight z(R_t, among the group's turns that have the same `state`).

    R_t is the sum over k >= t of gamma^(k - t) r_k. A state that occurs once adds 0, and a group of one gets 0.
    `std: none` only centres both terms. It follows the first author's code (gigpo/core_gigpo.py in langfengQ/DrMAS),
    but each episode counts once in the first term. That code has this as an option, and by default counts an episode
    once for each of its turns.
    GiGPO: Feng et al., arXiv 2505.10978.
    """
    mask = groups.turn_mask
    returns = returns_to_go(groups.turns("reward"), gamma)[mask]
    states = groups.turns("state")[mask].unique(return_inverse=True)[1]
    peers = (mask.nonzero()[:, 0] * len(states) + states).unique(return_inverse=True)[1]
    groups.report("matched_turn_share", peers.bincount()[peers] > 1)

    by_episode = _scores(groups.rewards.flatten(), torch.arange(len(mask)).repeat_interleave(groups.size), std, eps)
    by_state = torch.zeros_like(mask, dtype=returns.dtype).masked_scatter(mask, _scores(returns, peers, std, eps))
    advantages = by_episode.view(-1, groups.size, 1) + weight * by_state
    return advantages if groups.size > 1 else torch.zeros_like(advantages)


def _scores(values: Tensor, peers: Tensor, std: str, eps: float) -> Tensor:
    """Centre each value among those with its number in `peers`, and scale it as `std` says. A tie gives exactly 0."""

    def over_peers(numbers: Tensor, reduction: str) -> Tensor:
        return torch.zeros_like(numbers).scatter_reduce(0, peers, numbers, reduction, include_self=False)[peers]

    centered = values - over_peers(values, "mean")
    if std == "sample":
        centered = centered / ((over_peers(centered.square(), "sum") / (peers.bincount()[peers] - 1)).sqrt() + eps)
    return torch.where(over_peers(values, "amax") - over_peers(values, "amin") < TIE_SPREAD, 0.0, centered)
