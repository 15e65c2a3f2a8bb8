import torch
from torch import Tensor

from grpo_plugins import Groups, NonNegative, Number, declare


@declare()
def group_length(groups: Groups, *, weight: NonNegative = 0.1, right_from: Number | None = None) -> Tensor:
    """r + weight b if right, else r + weight min(b, 0), with b = 1/2 - (L - shortest) / (longest - shortest).

    The shortest and longest are the group's, and b is 0 where they are equal. A wrong answer gains nothing by being
    short. Right means an unshaped reward of 1, and wrong 0; for other rewards, `right_from` is the least that is right.
    The paper gives no weight, and turns the term on only after a warm-up.
    Kimi k1.5: Kimi Team, arXiv 2501.12599, section 2.3.3.
    """
    raw = groups.raw_rewards
    if right_from is None:
        groups.require((raw == 0) | (raw == 1), "Without its option right_from, group_length needs rewards of 0 or 1")
    # Rewards may have passed through float32, in which 0.7 is less than 0.7.
    right = raw.float() >= (1 if right_from is None else right_from)
    excess = groups.lengths - groups.lengths.amin(1, keepdim=True)
    span = excess.amax(1, keepdim=True)
    brevity = torch.where(span > 0, 0.5 - excess / span, 0.0)
    bonus = weight * torch.where(right, brevity, brevity.clamp(max=0))
    groups.report("length_bonus", bonus)
    return groups.rewards + bonus
