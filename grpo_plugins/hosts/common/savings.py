"""Why a method or a model may rule out skipping work, on any host."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from grpo_plugins.core.method import Method

NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")
UNUSED_HEADS = ("classifier", "summary", "classif_")


@dataclass(frozen=True)
class Saving:
    title: str
    reasons: list[str]
    """Why the saving is off."""

    @property
    def on(self) -> bool:
        return not self.reasons

    def __str__(self) -> str:
        return f"{self.title}: on" if self.on else f"{self.title}: off ({'; '.join(self.reasons)})"


def gradient_on_dead_rows(method: Method) -> Iterator[str]:
    """Why a row with zero advantage may still have a gradient."""
    for loss in (method.parts.loss, method.parts.kl):
        if loss and not loss.traits.zero_at_zero_advantage:
            cause = "learns from its teacher" if loss.traits.teacher else "lacks zero_at_zero_advantage"
            yield f"{loss.name} {'is a KL term' if loss.traits.reference else cause}"


def randomness(model: Mapping[str, Any]) -> Iterator[str]:
    """Why two passes of a model with these settings may give different log-probs."""
    for name, value in model.items():
        if NOISE.search(name) and not name.startswith(UNUSED_HEADS) and isinstance(value, int | float) and value > 0:
            yield f"the model is random in training: {name}={value}"
