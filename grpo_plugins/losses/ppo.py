from typing import Annotated

from pydantic import Field
from torch import Tensor

from grpo_plugins import Fraction, NonNegative, Number, Tokens, declare
from grpo_plugins.losses.abc import abc


@declare(
    plain_ppo=True,
    zero_at_zero_advantage=True,
    clip_bounds={"clip_low": "low", "clip_high": "high", "dual_clip": "dual"},
)
def ppo(
    tokens: Tokens,
    *,
    clip_low: Fraction = 0.2,
    clip_high: NonNegative = 0.2,
    dual_clip: Annotated[Number, Field(gt=1)] | None = None,
) -> Tensor:
    """loss = -min(ratio A, clip(ratio, 1 - clip_low, 1 + clip_high) A).

    For A < 0 the ratio is unbounded above, unless `dual_clip` caps it; verl's `vanilla` caps it at 3 by default.
    PPO: Schulman et al., arXiv 1707.06347.
    """
    # The min keeps only the bounds that stop a move in the advantage's direction: quadrants 1 and 3.
    return abc(tokens, eps1=clip_high, eps2=None, eps3=dual_clip and dual_clip - 1, eps4=clip_low)
