"""What a toy task provides."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random


@dataclass(frozen=True)
class Problem:
    wordings: list[str]
    """The prompt, and then its rephrasings. Tokens are separated by spaces."""
    ground_truth: str
    demonstrate: Callable[[Random], str]
    """An answer from an unreliable teacher, for the warm start."""


@dataclass(frozen=True)
class ToyTask:
    train: list[Problem]
    held_out: list[Problem]
    """The problems seen neither in the warm start nor in RL, in any wording."""
    warm_start_steps: int
    lessons: list[Problem] | None = None
    """What the warm start learns from, if not from `train`."""
    tools: list[dict] | None = None
    """The entries of verl's tool file, if the task is an agent's."""
