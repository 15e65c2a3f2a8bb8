from torch import Tensor

from grpo_plugins import Fraction, NonNegative, Tokens, declare
from grpo_plugins.losses.ppo import ppo


@declare(
    columns=("tie_sign",),
    entropy=True,
    zero_at_zero_advantage=True,
    clip_bounds={"clip_low": "low", "clip_high": "high"},
)
def entropy_on_ties(
    tokens: Tokens, *, alpha: NonNegative = 0.1, clip_low: Fraction = 0.2, clip_high: NonNegative = 0.2
) -> Tensor:
    """loss = ppo, with A = alpha H in an all-right group and A = -alpha (max H - H) in an all-wrong one.

    H is the token's entropy under the current policy, detached, and the maximum is over its response. Other groups
    keep their advantage. The shaper `mark_ties` says which groups are tied.
    RL-ZVP: Le et al., arXiv 2509.21880, equation 5.
    """
    entropy, sign = tokens.entropy.detach(), tokens.column("tie_sign")
    on_ties = (sign > 0) * entropy - (sign < 0) * (entropy.amax(1, keepdim=True) - entropy)
    shaped = tokens.with_advantages(tokens.advantages + alpha * on_ties)
    return ppo(shaped, clip_low=clip_low, clip_high=clip_high, dual_clip=None)
