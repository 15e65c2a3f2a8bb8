from torch import Tensor

from grpo_plugins import ConfigError, Count, Groups, NonNegative, declare


@declare(penalizes_overlong=True)
def overlong(
    groups: Groups, *, max_length: Count | None = None, buffer: Count | None = None, factor: NonNegative = 1.0
) -> Tensor:
    """r - factor clip((L - (max_length - buffer)) / buffer, 0, 1).

    The penalty grows over the last `buffer` tokens. `max_length` defaults to the response budget, and `buffer` to a
    fifth of it, as in the paper (4,096 of 20,480). The paper's rewards are +1 and -1.
    DAPO: Yu et al., arXiv 2503.14476.
    """
    limit = max_length or groups.response_budget
    ramp = buffer or limit / 5
    if ramp > limit:
        raise ConfigError(f"grpo.options.overlong.buffer={buffer} is more than the maximum length, {limit}.")
    penalty = factor * ((groups.lengths - (limit - ramp)) / ramp).clamp(0, 1)
    groups.report("overlong_penalty", penalty)
    return groups.rewards - penalty
