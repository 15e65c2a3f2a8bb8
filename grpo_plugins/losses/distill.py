from torch import Tensor

from grpo_plugins import Positive, Tokens, declare
from grpo_plugins.losses.ppo import ppo


@declare(teacher=True, ignores_advantages=lambda options: not options["with_reward"])
def distill(tokens: Tokens, *, beta: Positive = 1.0, clamp: Positive | None = None, with_reward: bool = True) -> Tensor:
    """loss = ppo, with the advantage A + beta d for each token, where d = log pi_teacher - log pi_old.

    Without `with_reward`, A is left out, and the expected gradient is that of the reverse KL at each position.
    `clamp` bounds d on both sides. The clip is that of `grpo.options.ppo`.
    On-policy distillation: this follows Thinking Machines' code in tinker-cookbook, which also adds d to A.
    """
    gap = tokens.teacher_log_probs - tokens.old_log_probs
    credit = beta * (gap if clamp is None else gap.clamp(-clamp, clamp))
    return ppo(tokens.with_advantages(tokens.advantages + credit if with_reward else credit))
