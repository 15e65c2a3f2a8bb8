"""The checks for samplers that choose a step's prompts."""

from typing import Any

import torch

from grpo_plugins.api.candidates import VISITS, Candidates
from grpo_plugins.core.sampling import preferred
from grpo_plugins.testing.suite import Suite, expect

TRIES = 8
RIGHT = [0, 1, 4, 4, 7, 8]
"""What each made-up prompt scores on every visit."""
TURNS = 400


class ChooserChecks(Suite):
    CHECKS = (*Suite.CHECKS, "no_starvation")
    ARGUMENTS = ("candidates",)

    def runs(self) -> None:
        expect(any(self.play()), "it never chooses a prompt.")

    def repeatable(self) -> None:
        expect(self.play() == self.play(), "it chooses others the second time. Take randomness from candidates.seed.")

    def no_starvation(self) -> None:
        late = {prompt for chosen in self.play()[TURNS // 2 :] for prompt in chosen}
        for prompt, right in enumerate(RIGHT):
            expect(
                prompt in late,
                f"a prompt that scored {right} of {TRIES} was passed over {TURNS // 2} times in a row, so bad luck "
                "could lose it for good. Bring it back once candidates.waited is large.",
            )

    def play(self) -> list[list[int]]:
        """The prompts chosen at each turn, when the same ones are offered again and again."""
        tries, waited = torch.zeros(len(RIGHT), VISITS), torch.zeros(len(RIGHT))
        wanted, state, turns = max(len(RIGHT) // self.traits.candidates, 1), dict[str, Any](), []
        for turn in range(TURNS):
            self._columns = self.columns(range(len(RIGHT)))
            right = tries * torch.tensor(RIGHT)[:, None] / TRIES
            candidates = Candidates(wanted, tries.clone(), right, waited.clone(), turn, self._columns)
            candidates.state = state
            turns.append(chosen := preferred(self.watched, candidates)[:wanted])
            tries[chosen] = torch.cat([torch.full((len(chosen), 1), TRIES), tries[chosen, :-1]], 1)
            waited += 1
            waited[chosen] = 0
        return turns

    def inputs(self, *arguments: Any) -> dict[str, Any]:
        given = {f"candidates.{name}": getattr(arguments[0], name) for name in ("tries", "right", "waited")}
        return given | {"a column": self._columns.content}
