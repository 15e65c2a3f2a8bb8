import torch
from torch import Tensor

from grpo_plugins import Fraction, Groups, declare


@declare(min_group_size=2)
def turn_return(groups: Groups, *, gamma: Fraction = 1.0) -> Tensor:
    """A_t = R_t - the group's mean of R_1, where R_t = the sum over k >= t of gamma^(k - t) r_k.

    A turn is credited with what it and later turns earned. All turns share one baseline, since one for each turn's
    number would be a mean over the episodes that chose to go on. With all the reward on the last turn and gamma = 1,
    this is `dr_grpo`. A group of one gets 0. It is REINFORCE with the return to go, and follows no one paper.
    """
    returns = returns_to_go(groups.turns("reward"), gamma)
    first = returns[:, :, :1]
    lowest = first.amin(1, keepdim=True)  # taken off first, so that equal returns give exactly 0
    advantages = returns - lowest - (first - lowest).mean(1, keepdim=True)
    return advantages if groups.size > 1 else torch.zeros_like(advantages)


def returns_to_go(rewards: Tensor, gamma: float) -> Tensor:
    returns = rewards.clone()
    for turn in reversed(range(rewards.shape[-1] - 1)):
        returns[..., turn] += gamma * returns[..., turn + 1]
    return returns
