"""What a sampler sees and edits: one prompt, and the list of responses to draw for it."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo_plugins.api.record import Record
from grpo_plugins.errors import DataError

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Draw:
    """One response to sample. Edit it with `dataclasses.replace`."""

    wording: int = 0
    """The number of the wording. 0 is the original prompt."""
    messages: Messages | None = None
    """The prompt to sample from, if it is not the original."""
    temperature: float | None = None
    """The temperature to sample at. None is the run's."""
    seed: int | None = None
    """The request's seed. With None, it is derived from the prompt's seed and the draw's number."""


@dataclass
class Prompt(Record):
    messages: Messages
    group_size: int
    seed: int = 0
    columns: Mapping[str, Any] = field(default_factory=dict)
    fits: Callable[[Messages], bool] = lambda messages: True
    """Whether a message list, once templated, is within the run's prompt length."""
    results: list[tuple[Draw, float | None]] = field(default_factory=list)
    """The finished draws with their rewards; None where a draw failed. Empty in the first round."""
    reports: dict[str, float] = field(default_factory=dict)

    def column(self, name: str) -> Any:
        if name not in self.columns:
            raise DataError(f"A sampler needs the column {name!r}, which the data does not have.")
        return self.columns[name]

    def report(self, name: str, value: float) -> None:
        """Log the mean of `value` over the step's prompts as `grpo/<name>`."""
        self.reports[name] = float(value)


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that is the same in every process and run."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
