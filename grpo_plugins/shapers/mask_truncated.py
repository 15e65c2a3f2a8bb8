from torch import Tensor

from grpo_plugins import Groups, declare


@declare(masks_truncated=True)
def mask_truncated(groups: Groups) -> Tensor:
    """weight = 0 for a response that was cut off.

    Its reward stays in the group's baseline. Its tokens leave a mean over tokens; it still counts in a mean over rows.
    DAPO's overlong filtering: Yu et al., arXiv 2503.14476.
    """
    groups.mute(groups.truncated)
    return groups.rewards
