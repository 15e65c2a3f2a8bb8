from torch import Tensor

from grpo_plugins import NonNegative, Tokens, bounded_exp, declare


@declare(k3_beta=lambda options: options["beta"], reference=True, ignores_old_policy=True)
def k3(tokens: Tokens, *, beta: NonNegative = 0.04) -> Tensor:
    """loss = beta (exp(d) - d - 1), with d = log pi_ref - log pi.

    Unlike verl's `low_var_kl` it is not clamped at 10, where the gradient would vanish.
    GRPO: Shao et al., arXiv 2402.03300.
    """
    gap = tokens.ref_log_probs - tokens.log_probs
    kl = bounded_exp(gap) - gap - 1
    tokens.report("kl", kl)
    return beta * kl
