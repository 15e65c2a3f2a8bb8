import torch
from torch import Tensor

from grpo_plugins import Positive, Tokens, declare


@declare(
    implements="sapo",
    zero_at_zero_advantage=True,
    needs_off_policy=True,
    gate_temperatures={"tau_pos": "positive", "tau_neg": "negative"},
)
def soft_gate(tokens: Tokens, *, tau_pos: Positive = 1.0, tau_neg: Positive = 1.05) -> Tensor:
    """loss = -A (4 / tau) sigmoid(tau (ratio - 1)), with tau_pos where A > 0 and tau_neg elsewhere.

    At a ratio of 1 the gradient is GRPO's. Away from 1 it fades smoothly, and faster for a negative advantage.
    SAPO: Gao et al., arXiv 2511.20347.
    """
    tau = torch.full_like(tokens.advantages, tau_neg).masked_fill(tokens.advantages > 0, tau_pos)
    return -tokens.advantages * 4 / tau * torch.sigmoid(tau * (tokens.ratio - 1))
