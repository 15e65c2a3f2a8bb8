import torch
from torch import Tensor

from grpo_plugins import TIE_SPREAD, Groups, Number, declare


@declare(learns_from_ties=True, columns=lambda options: ("acc",) if options["right_above"] is None else ())
def mark_ties(groups: Groups, *, right_above: Number | None = None) -> Tensor:
    """Puts the column tie_sign: in a tied group 1 for a right response and -1 for a wrong one, and 0 elsewhere.

    A response is right if its `acc` is 1, so partial credit does not make it so. With `right_above`, it is right if
    its reward is above that. A group of one gets 0. The rewards stay as they are.
    RL-ZVP: Le et al., arXiv 2509.21880.
    """
    right = groups.column("acc") >= 1 - TIE_SPREAD if right_above is None else groups.rewards > right_above
    groups.put("tie_sign", torch.where(groups.tied & (groups.size > 1), torch.where(right, 1.0, -1.0), 0.0))
    return groups.rewards
