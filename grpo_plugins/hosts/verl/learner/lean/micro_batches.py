"""Cuts a rank's rows into micro-batches that each fit the token budget as a tree."""

from bisect import bisect_left

from tensordict import TensorDict

from grpo_plugins.hosts.verl.learner.lean.prefixes import by_prefix, needed_tokens

KEYS_PER_TOKEN = 4
"""How many gathered keys count as one token of the budget.

A key, its value and their gradients take at most 6 numbers for each hidden unit. A token's activations in one layer
take over 24. So a micro-batch needs no more memory than one of stock verl's under the same budget.
"""


class TreeCutter:
    def __init__(self, batch: TensorDict, budget: int) -> None:
        rows, self._budget = needed_tokens(batch), budget
        self._branches = by_prefix(rows)
        self._lengths = [len(rows[branch.row]) for branch in self._branches]
        self._costs = []
        """What each row adds to a micro-batch that has the row before it."""
        responses = batch["response_mask"].offsets().diff().tolist()
        for branch, length in zip(self._branches, self._lengths, strict=True):
            gathered = 0 if branch.continues else branch.shared / KEYS_PER_TOKEN
            # The head runs for each row, even where two rows are the same.
            self._costs.append(max(length - branch.shared + gathered, min(responses[branch.row], length)))

    def fewest(self) -> int:
        return len(self._starts(self._budget))

    def cut(self, count: int) -> list[list[int]]:
        """The rows of `count` micro-batches of about one size. `count` is at least `fewest`, and at most the rows."""
        capacity = bisect_left(range(self._budget), True, key=lambda each: len(self._starts(each)) <= count)
        starts = self._starts(capacity)
        order = [branch.row for branch in self._branches]
        parts = [order[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
        while len(parts) < count:
            parts.sort(key=len)
            longest = parts.pop()
            parts += [longest[: len(longest) // 2], longest[len(longest) // 2 :]]
        return parts

    def _starts(self, capacity: int) -> list[int]:
        """Where each micro-batch starts, if each takes as many rows as fit. A row that is too long runs alone."""
        starts, total = [0], len(self._branches)
        while True:
            start = starts[-1]
            stop, cost = start + 1, float(self._lengths[start])
            while stop < total and (cost := cost + self._costs[stop]) <= capacity:
                stop += 1
            if stop == total:
                return starts
            # A cut between an episode's turns would run the earlier ones twice.
            starts.append(next((at for at in range(stop, start, -1) if not self._branches[at].continues), stop))
