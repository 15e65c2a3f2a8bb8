"""The checks for samplers that share a budget among a batch's prompts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from grpo_plugins.api.pool import Pool
from grpo_plugins.core.sampling import next_allocation
from grpo_plugins.errors import ConfigError, PluginError
from grpo_plugins.testing.samplers import GROUP_SIZES, outcomes
from grpo_plugins.testing.suite import Fault, Suite, expect

VISITS = 20


@dataclass
class Visits:
    """The same prompts, met again and again."""

    outcomes: list[str]
    sizes: Tensor
    """`[visits, prompts]`: the draws that each prompt got on each visit."""
    history: Tensor


class AllocatorChecks(Suite):
    CHECKS = (*Suite.CHECKS, "no_starvation", "history")
    ARGUMENTS = ("pool",)

    def runs(self) -> None:
        # Every round but the last spends some of the budget, so a sampler that stays within it ends.
        try:
            expect(self.batches, f"it refuses every mean group size in {GROUP_SIZES}. {self.refusal}")
        except PluginError as error:
            raise Fault(f"{error} Return whole counts within pool.budget - pool.drawn.sum(), then zeros.") from None

    def repeatable(self) -> None:
        expect(
            all(torch.equal(a.sizes, b.sizes) for a, b in zip(self.batches, self.play_all(), strict=True)),
            "the same rewards give other sizes the second time. Keep state in pool.history only, which is saved.",
        )

    def no_starvation(self) -> None:
        for batch in self.batches:
            for outcome, draws in zip(batch.outcomes, batch.sizes[VISITS // 2 :].sum(0), strict=True):
                expect(
                    draws > 0,
                    f"a prompt on which {outcome} got no draw in its last {VISITS // 2} visits, so nothing could show "
                    "that it has changed. Give every prompt a minimum.",
                )

    def history(self) -> None:
        expect(
            not self.traits.history or any(batch.history.any() for batch in self.batches),
            "it never writes its history. Assign in place, as in pool.history[:] = ..., or remove history=.",
        )

    @cached_property
    def batches(self) -> list[Visits]:
        return self.play_all()

    def play_all(self) -> list[Visits]:
        names, batches = list(outcomes(self.own_levels)), []
        self.refusal: Exception | None = None
        for size in GROUP_SIZES:
            try:
                batches += [self.play(batch, size) for batch in ([*names, *names[:3]], names[1:2] * 3, names[3:])]
            except ConfigError as error:  # its options may not suit this group size
                self.refusal = error
        return batches

    def play(self, names: list[str], size: int) -> Visits:
        cycles = [outcomes(self.own_levels)[name] for name in names]
        history, sizes = torch.zeros(len(names), self.traits.history), []
        for _ in range(VISITS):
            self._columns = self.columns(range(len(names)))
            pool = Pool(size * len(names), history, self._columns)
            while any(counts := next_allocation(self.watched, pool)):
                for rewards, cycle, count, drawn in zip(pool.rewards, cycles, counts, pool.drawn.tolist(), strict=True):
                    rewards += [r for n in range(drawn - count, drawn) if (r := cycle[n % len(cycle)]) is not None]
            sizes.append(pool.drawn)
        return Visits(names, torch.stack(sizes), history)

    def inputs(self, *arguments: Any) -> dict[str, Any]:
        pool = arguments[0]
        given = {f"pool.{name}": getattr(pool, name) for name in ("budget", "round", "drawn")}
        return given | {"pool.rewards": repr(pool.rewards), "a column": self._columns.content}
