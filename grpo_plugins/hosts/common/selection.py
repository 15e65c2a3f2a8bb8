"""Fills a batch with the prompts that a method's samplers choose, and remembers how each of them went."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from grpo_plugins.api.candidates import VISITS, Candidates
from grpo_plugins.api.draws import derive_seed
from grpo_plugins.core.method import Method
from grpo_plugins.core.pass_rates import solved
from grpo_plugins.hosts.common.metrics import mean_reports
from grpo_plugins.hosts.common.outcomes import Columns, Row
from grpo_plugins.hosts.common.prompt_history import PromptHistory

# A prompt's history: the tries of each remembered group, the right ones of each, the turns that it has waited, and
# the tries and right ones of all earlier groups. Checkpoints hold this layout, so add to it only at the end.
TRIES, RIGHT, WAITED = slice(0, VISITS), slice(VISITS, 2 * VISITS), 2 * VISITS
EARLIER_TRIES, EARLIER_RIGHT, WIDTH = WAITED + 1, WAITED + 2, WAITED + 3


class PromptChooser:
    def __init__(self, method: Method, history: PromptHistory) -> None:
        self._method, self._history = method, history
        self._factor = math.prod(part.traits.candidates for part in method.parts.choosers)
        self._reports: list[dict[str, float]] = []

    def choose(self, count: int, next_row: Callable[[], tuple[int, Row]], most: int, step: int, seed: int) -> list[Row]:
        """Return `count` prompts to train on.

        `next_row` gives the data's next prompt with its key. `most` is the size of the data.
        """
        chosen: list[Row] = []
        passed_over: list[tuple[int, Row]] = []
        while (wanted := count - len(chosen)) and (seen := len(chosen) + len(passed_over)) < max(most, count):
            offered = [next_row() for _ in range(min(wanted * self._factor, max(most, count) - seen))]
            picked = self._ask(offered, wanted, step, derive_seed(seed, step, seen, len(self._reports)))
            chosen += [row for number, (_, row) in enumerate(offered) if number in picked]
            passed_over += [pair for number, pair in enumerate(offered) if number not in picked]
        self._reports.append({"passed_over_share": len(passed_over) / (len(chosen) + len(passed_over))})
        if wanted:  # the samplers accept too few of the whole data, so take those that have waited longest
            waited = self._history.read([key for key, _ in passed_over])[:, WAITED]
            chosen += [passed_over[number][1] for number in waited.argsort(descending=True, stable=True)[:wanted]]
        return chosen

    def _ask(self, offered: list[tuple[int, Row]], wanted: int, step: int, seed: int) -> set[int]:
        keys, rows = zip(*offered, strict=True)
        history = self._history.read(keys)
        latest = history[:, TRIES], history[:, RIGHT], history[:, WAITED]
        earlier = history[:, EARLIER_TRIES], history[:, EARLIER_RIGHT]
        candidates = Candidates(wanted, *latest, seed, Columns([], rows), *earlier)
        picked = self._method.choose(candidates, step)
        self._reports.append(candidates.reports)
        history[:, WAITED] += 1
        history[picked, WAITED] = 0
        self._history.write(keys, history)
        return set(picked)

    def record(self, key: int, accuracies: Sequence[Any]) -> None:
        """Remember how a prompt's group went. `accuracies` has the `acc` of each scored response to the prompt."""
        if not accuracies:
            return
        history = self._history.read([key])[0]
        right = sum(map(solved, accuracies))
        for part, earlier, newest in ((TRIES, EARLIER_TRIES, len(accuracies)), (RIGHT, EARLIER_RIGHT, right)):
            history[earlier] += history[part][-1]
            history[part] = torch.cat([torch.tensor([newest]), history[part][:-1]])
        history[WAITED] = 0
        self._history.write([key], history[None])

    def take_metrics(self) -> dict[str, float]:
        reports, self._reports = self._reports, []
        return mean_reports(reports)
