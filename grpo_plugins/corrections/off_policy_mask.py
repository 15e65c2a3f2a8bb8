from torch import Tensor

from grpo_plugins import NonNegative, Tokens, declare


@declare()
def off_policy_mask(tokens: Tokens, *, delta: NonNegative = 0.5) -> Tensor:
    """weight = 0 where A < 0 and the response's mean of log(pi_sampler / pi) is above delta, else 1.

    The model is not pushed away from mistakes that it would no longer make. The paper gives no delta; 0.5 is the value
    that TRL suggests.
    DeepSeek-V3.2: DeepSeek-AI, arXiv 2512.02556, section 3.1.
    """
    gap = (tokens.rollout_log_probs - tokens.log_probs.detach()).sum(1, keepdim=True)
    masked = (tokens.advantages < 0) & (gap / tokens.mask.sum(1, keepdim=True).clamp(min=1) > delta)
    tokens.report("off_policy_masked_share", masked, zero_on_dead_rows=True)
    return (~masked).to(gap.dtype)
