"""Turns off the noise in a model's forward pass, which the loss would take for a change of policy."""

import re

from torch import nn

_RATE = re.compile(r"\w*(dropout|jitter_noise|layerdrop)(_p|_prob|_rate)?")


def turn_off_dropout(model: nn.Module) -> bool:
    """Set every dropout rate to 0, and return whether any was on.

    TRL's `disable_dropout` misses rates that are plain attributes, as attention's is.
    """
    found = False
    for module in model.modules():
        names = ["p"] if isinstance(module, nn.Dropout) else filter(_RATE.fullmatch, list(vars(module)))
        for name in names:
            if isinstance(rate := getattr(module, name), float) and rate > 0:
                setattr(module, name, 0.0)
                found = True
    return found
