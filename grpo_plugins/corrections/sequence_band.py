import torch
from torch import Tensor

from grpo_plugins import Fraction, Positive, Tokens, bounded_exp, declare


@declare(
    reweights=lambda options: options["weighted"],
    needs_same_policy=lambda options: options["high"] - options["low"] < 0.01,
)
def sequence_band(tokens: Tokens, *, low: Fraction = 0.999, high: Positive = 1.002, weighted: bool = True) -> Tensor:
    """weight = w, or 0 for a whole response whose geometric mean of w is outside [low, high]; w = pi_old / pi_sampler.

    Without `weighted` a response that is kept has the weight 1, so it can be combined with a cap. The default band
    suits responses of thousands of tokens from a sampler that differs only by rounding. Under an asynchronous trainer
    or several temperatures, a band narrower than 0.01 is refused.
    NeMo-RL's sequence mask, with the band that its ProRLv2 guide gives for MoE models.
    """
    log_weight = tokens.old_log_probs - tokens.rollout_log_probs
    mean = bounded_exp(log_weight.sum(1, keepdim=True) / tokens.mask.sum(1, keepdim=True).clamp(min=1))
    outside = ((mean < low) | (mean > high)).expand_as(log_weight)
    tokens.report("sequence_masked_share", outside)
    return torch.where(outside, 0.0, bounded_exp(log_weight) if weighted else torch.ones_like(log_weight))
