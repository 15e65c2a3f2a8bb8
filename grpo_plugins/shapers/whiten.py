from typing import Literal

import torch
from torch import Tensor

from grpo_plugins import Groups, NonNegative, declare


@declare()
def whiten(groups: Groups, *, over: Literal["rows", "tokens"] = "rows", eps: NonNegative = 1e-6) -> Tensor:
    """(v - mean) / (std + eps), with the mean and the sample std of the whole batch.

    It is meant for `advantage_shapers`, where v is the advantage. `over: tokens` counts each row once per token, as
    verl does; that moves tied groups off 0, so they are no longer skipped.
    The last step of GDPO, arXiv 2601.05242, and of ScaleRL, arXiv 2510.13786.
    """
    values = groups.batch("rewards")
    counts = groups.batch("lengths") if over == "tokens" else torch.ones_like(values)
    mean = (counts * values).sum() / counts.sum()
    std = ((counts * (values - mean).square()).sum() / (counts.sum() - 1).clamp(min=1)).sqrt()
    if std == 0:
        return torch.zeros_like(groups.rewards)
    # Centred advantages have a mean of 0 but for rounding, which would give every tied row a tiny gradient.
    return (groups.rewards - (0.0 if mean.abs() < 1e-9 * std else mean)) / (std + eps)
