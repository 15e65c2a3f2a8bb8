from torch import Tensor

from grpo_plugins import Count, Fraction, Tokens, bounded_exp, declare
from grpo_plugins.losses.ppo import ppo


@declare(teacher=True, zero_at_zero_advantage=True)
def teacher_weight(
    tokens: Tokens, *, share: Fraction = 0.5, bound: Fraction = 0.2, decay_steps: Count | None = None
) -> Tensor:
    """loss = ppo, with the advantage A (1 - share + share clip(exp(sign(A) d), 1 - bound, 1 + bound)).

    Here d = log pi_teacher - log pi_old. The reward decides the sign, and the teacher only how much each token gets.
    With `decay_steps`, the share falls linearly, and is 0 once that many steps are done.
    RLSD: arXiv 2604.03128, as in its authors' code.
    """
    if decay_steps:
        share *= max(1 - (tokens.step - 1) / decay_steps, 0)
    gap = tokens.teacher_log_probs - tokens.old_log_probs
    weight = bounded_exp(tokens.advantages.sign() * gap).clamp(1 - bound, 1 + bound)
    return ppo(tokens.with_advantages(tokens.advantages * (1 - share + share * weight)))
