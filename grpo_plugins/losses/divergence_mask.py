from typing import Literal

import torch
from torch import Tensor

from grpo_plugins import Positive, Tokens, bounded_exp, declare


@declare(
    implements=lambda options: f"dppo_{options['divergence']}",
    zero_at_zero_advantage=True,
    stops_gradient=True,
    needs_off_policy=lambda options: options["against"] == "old",
    rollout_log_probs=lambda options: options["against"] == "sampler",
    reweights=lambda options: options["against"] == "sampler",
)
def divergence_mask(
    tokens: Tokens,
    *,
    delta: Positive = 0.15,
    divergence: Literal["tv", "kl"] = "tv",
    against: Literal["old", "sampler"] = "sampler",
    cap: Positive | None = None,
) -> Tensor:
    """loss = -w A log pi, with w = pi / mu detached; 0 where pi has moved more than delta from mu in A's direction.

    mu is the sampler, or the old policy as in verl, which also caps w at 3. The distance is between two outcomes, this
    token or another: |pi - mu| for `tv`, or their KL, for which delta is about 0.05. Unlike a ratio's clip it does not
    hold back unlikely tokens. The authors pair delta 0.15 with no cap, and 0.2 with a cap of 5.
    DPPO: Qi et al., arXiv 2602.04879.
    """
    log_pi, log_mu = tokens.log_probs.detach(), tokens.old_log_probs if against == "old" else tokens.rollout_log_probs
    pi, mu = log_pi.exp(), log_mu.exp()
    if divergence == "tv":
        distance = (pi - mu).abs()
    else:
        distance = mu * (log_mu - log_pi) + (1 - mu) * ((1 - mu + 1e-8) / (1 - pi + 1e-8)).log()
    masked = (distance > delta) & (tokens.advantages * (pi - mu) > 0)
    tokens.report("clipped_share", masked, zero_on_dead_rows=True)
    weight = bounded_exp(log_pi - log_mu).clamp(max=cap or torch.inf)
    return torch.where(masked, 0.0, -weight * tokens.advantages * tokens.log_probs)
