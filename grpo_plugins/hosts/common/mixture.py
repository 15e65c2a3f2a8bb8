"""Draws prompts from several sources, so that those which are trained on follow the sources' weights."""

import copy
import heapq
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from grpo_plugins.api.draws import derive_seed


def apportion(count: int, weights: Mapping[str, float], taken: Mapping[str, int]) -> list[str]:
    """The sources of the next `count` prompts: each goes to the source that is furthest behind its weight.

    This is Sainte-Laguë's rule for seats. Unlike random draws, it keeps every stretch of prompts close to the weights.
    """
    queue = [((taken.get(name, 0) + 0.5) / weight, name, taken.get(name, 0)) for name, weight in weights.items()]
    heapq.heapify(queue)
    chosen = []
    for _ in range(count):
        _, name, had = queue[0]
        chosen.append(name)
        heapq.heapreplace(queue, ((had + 1.5) / weights[name], name, had + 1))
    return chosen


class Mixture:
    """Draws the sources' rows by their weights.

    Each source makes its own passes over its rows, in a new order each time.

    It is saved and restored under the names of torchdata's loader, whose place it takes.
    """

    def __init__(
        self, rows: Mapping[str, Sequence[int]], weights: Mapping[str, float], shuffle: bool, seed: int | None
    ) -> None:
        self.rows, self.weights, self._shuffle = rows, dict(weights), shuffle
        self._seed = secrets.randbits(63) if seed is None else seed
        self._orders: dict[str, tuple[int, np.ndarray]] = {}
        self.next_iter_state: dict[str, Any] | None = None

    @property
    def _state(self) -> dict[str, Any]:
        if self.next_iter_state is None:
            counts: dict[str, Any] = {"read": Counter(), "taken": Counter(), "in_flight": {}}
            self.next_iter_state = {"seed": self._seed, "weights": self.weights, **counts}
        return self.next_iter_state

    @property
    def in_flight(self) -> dict[str, str]:
        """By uid, the source of each prompt that has been sent, and neither dropped nor handed to the learner."""
        return self._state["in_flight"]

    def next_sources(self, count: int) -> list[str]:
        return apportion(count, self.weights, self._state["taken"])

    def next_row(self, source: str) -> int:
        rows, read = self.rows[source], self._state["read"]
        passes, place = divmod(read[source], len(rows))
        read[source] += 1
        if not self._shuffle:
            return int(rows[place])
        seed = derive_seed(self._state["seed"], source, passes)
        if source not in self._orders or self._orders[source][0] != seed:
            self._orders[source] = seed, np.random.default_rng(seed).permutation(len(rows))
        return int(rows[self._orders[source][1][place]])

    def send(self, uids: Sequence[str], sources: Sequence[str]) -> None:
        self.in_flight.update(zip(uids, sources, strict=True))
        self._state["taken"].update(sources)

    def hand_over(self, uids: Iterable[str]) -> list[str]:
        """Note that these prompts have gone to the learner, and return their sources."""
        return [self.in_flight.pop(uid) for uid in uids if uid in self.in_flight]

    def drop(self, uids: Iterable[str]) -> list[str]:
        """Forget dropped prompts, and return their sources.

        Those then fall behind, and so supply the prompts that replace them.
        """
        sources = self.hand_over(uids)
        self._state["taken"].subtract(sources)
        return sources

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.next_iter_state = copy.deepcopy(state) if "read" in state else None  # otherwise it is verl's loader's
        if self._state["weights"] != self.weights:  # New weights hold from here on, and make up for nothing.
            self._state.update(weights=self.weights, taken=Counter())
