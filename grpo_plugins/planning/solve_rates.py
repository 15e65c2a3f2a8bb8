"""What every input of `plan` is read into."""

from dataclasses import dataclass, field

import numpy as np

from grpo_plugins.errors import DataError


@dataclass
class SolveRates:
    """The prompts' solve rates.

    Entry i stands for `prompts[i]` prompts with the solve rate `rates[i]`, measured from `tries[i]` if known.
    """

    source: str
    rates: np.ndarray
    prompts: np.ndarray
    tries: np.ndarray | None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        keep = self.prompts > 0
        if not keep.any():
            raise DataError("The input holds no prompts.")
        if self.tries is not None:
            if too_few := self.prompts[self.tries < 2].sum():
                self.notes.append(f"Prompts left out for having fewer than two tries: {too_few:,.0f}.")
            keep &= self.tries >= 2
            if not keep.any():
                raise DataError(
                    "No prompt has two tries, and one try says nothing about ties. "
                    "For a validation dump, sample with actor_rollout_ref.rollout.val_kwargs (n, do_sample and "
                    "temperature). If each row holds a prompt's solve rate, name its --rate-column."
                )
            self.tries = self.tries[keep]
        self.rates, self.prompts = self.rates[keep], self.prompts[keep]
