"""Prints the signs that a run is going wrong in verl's own output, for a run that `train` does not follow."""

from collections.abc import Iterable, Mapping
from typing import Any

from grpo_plugins.inspection.signs import watched


class SignLogger:
    """One of verl's loggers."""

    def __init__(self, earlier: Iterable[tuple[int, Mapping[str, Any]]]) -> None:
        self._watch = watched(earlier)

    def log(self, data: Mapping[str, Any], step: int) -> None:
        for sign in self._watch.see(step, data):
            print(f"grpo-plugins: {sign}", flush=True)
