"""The checks for a reward."""

import copy
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import Any

from grpo_plugins.api.sample import Sample
from grpo_plugins.core.rewards import Parts, Reward
from grpo_plugins.testing.suite import Columns, Suite, expect

ODD_RESPONSES = ("", " \n", "Ünï 数学 🙂 \x00", '{"score": 1} \\boxed{ ```python\n' * 3, "9" * 5000, "la " * 20_000)
QUESTION = "What is asked?"


class RewardChecks(Suite):
    CHECKS = (*Suite.CHECKS, "any_text", "same_parts", "empty_loses")
    pairs: Sequence[tuple[str, Any]] = ()
    """The examples, each a good response and its reference."""

    def signature(self) -> None:
        self.ARGUMENTS = ("response", "reference", "sample")[: 2 + Reward(self.part).takes_sample]  # type: ignore[misc]
        super().signature()

    def runs(self) -> None:
        expect(self.pairs, "there is nothing to call it on. Pass examples=[(a good response, its reference)].")
        Reward(self.part).check()
        for response, reference in self.pairs:
            Reward(self.part).check_reference(reference)
            parts = self._score(response, reference)
            expect(_is_finite(parts["score"]), f"it gave {response!r:.60} the score {parts['score']}.")
            for name, value in parts.items():
                plain = isinstance(name, str) and isinstance(value, Real | str | list | None)
                expect(plain, f"its part {name!r} is {value!r:.60}. Give a number, a text or a list.")

    def repeatable(self) -> None:
        calls = [*self.pairs, *(("", reference) for _, reference in self.pairs)] * 4
        alone = [self._score(*call)["score"] for call in calls]
        with ThreadPoolExecutor(4) as pool:
            together = [parts["score"] for parts in pool.map(lambda call: self._score(*call), calls)]
        expect(
            alone == together == alone[: len(calls) // 4] * 4,
            "it gave one response different scores. Hosts call it in any order, and from many threads at once.",
        )

    def any_text(self) -> None:
        for response in ODD_RESPONSES:
            advice = "Give it a low score: an unscored row escapes its penalty."
            try:
                score = self._score(response, self.pairs[0][1])["score"]
            except Exception as error:
                expect(False, f"for the response {response!r:.40}, {self._explain(error)}. {advice}")
            expect(_is_finite(score), f"it gave the response {response!r:.40} the score {score}. {advice}")

    def same_parts(self) -> None:
        response, reference = self.pairs[0]
        uneven = self._score(response, reference).keys() ^ self._score("", reference).keys()
        expect(not uneven, f"it reports {sorted(uneven)} for only some responses, which skews their means.")

    def empty_loses(self) -> None:
        for response, reference in self.pairs:
            good, empty = (self._score(text, reference)["score"] for text in (response, ""))
            expect(good > empty, f"an empty response scores {empty}, and {response!r:.60} only {good}.")

    def _score(self, response: str, reference: Any) -> Parts:
        values = {name: examples[0] for name, examples in self.columns([0]).content.items()}
        given = copy.deepcopy(reference)
        columns = _RowColumns(values, self.columns_read, self.part.traits.optional_columns)
        sample = Sample(response, [{"role": "user", "content": QUESTION}], columns, list(response.encode()))
        parts = Reward(self.part)(response, given, sample)
        if repr(given) != repr(reference):
            self.changed.add("the reference")
        return parts


class _RowColumns(Columns):
    def __init__(self, content: dict[str, Any], read: set[str], optional: Sequence[str]) -> None:
        super().__init__(content, read)
        self.optional = optional

    def __contains__(self, name: object) -> bool:
        return name in self.content

    def __getitem__(self, name: str) -> Any:
        if name in self.optional:
            raise KeyError(name)
        return super().__getitem__(name)


def _is_finite(score: float | None) -> bool:
    return score is not None and math.isfinite(score)
