"""What an agent-loop worker tells the driver about its samples."""

import copy
import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray

from grpo_plugins.errors import GrpoError
from grpo_plugins.hosts.common.source_metrics import GroupTotals

logger = logging.getLogger(__name__)


class FailedSample(NamedTuple):
    number: int
    why: str
    messages: Any
    outputs: list[tuple[list[int], list[int], list[int]]]
    """Each output's prompt, response and mask. There are none if the agent loop failed."""
    reported: dict[str, Any]


class FailedSamples(NamedTuple):
    uid: str
    source: str
    samples: list[FailedSample]
    whole: bool
    """Whether every sample of the group failed."""


@dataclass
class RolloutReport:
    """What happened in one worker since the driver last asked."""

    draws: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    failed: list[FailedSamples] = field(default_factory=list)
    """The samples that failed. They never reach the learner, so the stored samples get them from here."""
    fatal: GrpoError | None = None
    samplers: list[dict[str, float]] = field(default_factory=list)
    """What the samplers reported for each prompt."""
    groups: list[GroupTotals] = field(default_factory=list)
    accuracies: list[tuple[int, list[Any]]] = field(default_factory=list)
    """Each prompt's key and the `acc` of its scored responses, if the method chooses its prompts."""
    rewordings: int = 0
    ignored_rewordings: int = 0
    """The rewordings that gave the original prompt's tokens."""

    def note_error(self, error: Exception) -> str:
        """Record a sample's error, and return it in words.

        One of our errors stops the run, and any other costs only that sample.
        """
        cause: Any = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        words = f"{type(cause).__name__}: {cause}"
        if isinstance(cause, GrpoError):
            self.fatal = cause
        else:
            logger.error("A sample failed", exc_info=error)
            self.failures[words[:500]] += 1
        return words

    def take(self) -> "RolloutReport":
        """Returns the report so far and empties this one, which groups in flight go on writing to."""
        taken = copy.copy(self)
        vars(self).update(vars(RolloutReport()))
        return taken
