"""What a sampler sees when it chooses which prompts a step trains on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from grpo_plugins.api.record import PromptsRecord

VISITS = 8
"""How many of a prompt's latest groups are remembered one by one."""


@dataclass
class Candidates(PromptsRecord):
    """The next prompts of the data, with what happened when each was last drawn."""

    wanted: int
    """How many more prompts the step needs."""
    tries: Tensor
    """`[prompts, VISITS]`: the scored responses of each remembered group, newest first. 0 where there is none."""
    right: Tensor
    """`[prompts, VISITS]`: the responses in `tries` that had an `acc` of 1."""
    waited: Tensor
    """`[prompts]`: how often each prompt has been passed over since it was last chosen."""
    seed: int = 0
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    earlier_tries: Tensor = field(default_factory=lambda: torch.zeros(()))
    """`[prompts]`: the scored responses of all the groups before those in `tries`."""
    earlier_right: Tensor = field(default_factory=lambda: torch.zeros(()))
    """`[prompts]`: the responses in `earlier_tries` that had an `acc` of 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.earlier_tries = self.earlier_tries.expand(len(self.waited))
        self.earlier_right = self.earlier_right.expand(len(self.waited))
