from typing import Literal

from torch import Tensor

from grpo_plugins import NonNegative, Tokens, bounded_exp, declare


@declare(
    implements="cispo",
    zero_at_zero_advantage=True,
    stops_gradient=True,
    clip_bounds={"clip_low": "low", "clip_high": "high"},
    needs_off_policy=lambda options: options["against"] == "old",
    rollout_log_probs=lambda options: options["against"] == "sampler",
    reweights=lambda options: options["against"] == "sampler",
)
def clipped_weight(
    tokens: Tokens,
    *,
    clip_low: NonNegative | None = None,
    clip_high: NonNegative = 0.2,
    against: Literal["old", "sampler"] = "old",
) -> Tensor:
    """loss = -w A log pi, with the detached weight w = clip(ratio, 1 - clip_low, 1 + clip_high).

    The weight is clipped, not the update, so every token keeps a gradient. The paper has no lower bound, and does not
    give its upper one; 1.2 is that of verl's example. ScaleRL takes the ratio `against` the sampler.
    CISPO: MiniMax, arXiv 2506.13585.
    """
    anchor = tokens.old_log_probs if against == "old" else tokens.rollout_log_probs
    ratio = bounded_exp(tokens.log_probs.detach() - anchor)
    weight = ratio.clamp(0.0 if clip_low is None else 1 - clip_low, 1 + clip_high)
    tokens.report("clipped_share", (weight != ratio) & (tokens.advantages != 0), zero_on_dead_rows=True)
    return -weight * tokens.advantages * tokens.log_probs
