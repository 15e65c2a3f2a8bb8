"""The checks for samplers that edit one prompt's draws."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from grpo_plugins.api.draws import Draw, Messages, Prompt
from grpo_plugins.core.sampling import MAX_DRAWS, next_draws
from grpo_plugins.errors import ConfigError
from grpo_plugins.testing.suite import Columns, Suite, expect

GROUP_SIZES = (1, 2, 8, 16)
MANY_DRAWS = 64
"""The most draws, as a multiple of the group size that a sampler declares.

One that asks for more is taken not to end.
"""


def outcomes(levels: tuple[float, ...] | None) -> dict[str, list[float | None]]:
    """Cycles of rewards, by what a message calls them. None is a failed draw."""
    low, *_, high = levels or (0.0, 1.0)
    return {
        "rewards are mixed": [high, low, low, None],
        "all are wrong": [low],
        "all are right": [high],
        "all draws fail": [None],
    }


@dataclass
class Episode:
    prompt: Prompt
    outcome: str
    rounds: list[list[Draw]]
    limit: int

    @property
    def draws(self) -> list[Draw]:
        return [draw for draws in self.rounds for draw in draws]

    @property
    def when(self) -> str:
        return f"with G={self.prompt.group_size} when {self.outcome}"


class SamplerChecks(Suite):
    CHECKS = (*Suite.CHECKS, "ends", "seeds", "wordings", "temperatures", "group_factor")
    ARGUMENTS = ("prompt", "draws")

    def runs(self) -> None:
        for episode in self.episodes:
            expect(episode.rounds, f"it draws nothing {episode.when}. Return the first round's draws.")

    def repeatable(self) -> None:
        expect(
            [episode.rounds for episode in self.play_all()] == [episode.rounds for episode in self.episodes],
            "the same prompt gets other draws the second time. Keep no state, and take randomness from prompt.seed.",
        )

    def ends(self) -> None:
        for episode in self.episodes:
            expect(
                len(episode.draws) <= episode.limit,
                f"it still asks for more after {len(episode.draws)} draws {episode.when}. "
                "Return [] once len(prompt.results) reaches a limit.",
            )

    def seeds(self) -> None:
        for episode in self.episodes:
            expect(
                len({(draw.wording, draw.seed) for draw in episode.draws}) == len(episode.draws),
                f"two draws share a seed {episode.when}, so they may be the same response. Leave seed=None.",
            )

    def wordings(self) -> None:
        for episode in self.episodes:
            texts: dict[int, Messages | None] = {0: None}
            for draw in episode.draws:
                expect(
                    texts.setdefault(draw.wording, draw.messages) == draw.messages,
                    "it gives two prompts one wording number. Keep 0 for the original, and number the others from 1.",
                )
        for episode in self.play_all(fits=False):
            expect(
                all(draw.messages is None for draw in episode.draws),
                "it uses a wording that is too long for the run. Ask prompt.fits(messages) first.",
            )
        reworded = any(draw.messages for episode in self.episodes for draw in episode.draws)
        expect(reworded or not self.traits.anchored, "it never rewords the prompt. Remove anchored=True.")

    def temperatures(self) -> None:
        found = [d.temperature for episode in self.episodes for d in episode.draws if d.temperature is not None]
        expect(found or not self.traits.temperatures, "it sets no temperature. Remove temperatures=True.")
        expect(found or not self.traits.own_temperature, "it sets no temperature. Remove own_temperature=True.")
        for temperature in found:
            expect(0 < temperature < math.inf, f"it sets the temperature {temperature}. Keep it above 0 and finite.")

    def group_factor(self) -> None:
        factor = self.traits.group_factor
        for episode in self.episodes:
            first, size = len(episode.rounds[0]), episode.prompt.group_size
            expect(
                first <= factor * size,
                f"its first round has {first} draws {episode.when}. Declare group_factor={math.ceil(first / size)}.",
            )
        expect(
            factor == 1 or any(len(e.draws) > (factor - 1) * e.prompt.group_size for e in self.episodes),
            f"it never draws {factor} times the group size. Lower group_factor.",
        )

    @cached_property
    def episodes(self) -> list[Episode]:
        return self.play_all()

    def play_all(self, fits: bool = True) -> list[Episode]:
        episodes, refusal = [], None
        for number, (size, outcome) in enumerate(product(GROUP_SIZES, outcomes(self.own_levels))):
            self._columns = {name: values[0] for name, values in self.columns([number]).content.items()}
            columns = Columns(self._columns, self.columns_read)
            prompt = Prompt([{"role": "user", "content": "What is 6 x 7?"}], size, number, columns, lambda _: fits)
            try:
                episodes.append(self.play(prompt, outcome))
            except ConfigError as error:  # its options may not suit this group size
                refusal = error
        expect(episodes, f"it refuses every group size in {GROUP_SIZES}. {refusal}")
        return episodes

    def play(self, prompt: Prompt, outcome: str) -> Episode:
        size = prompt.group_size * self.traits.group_factor
        episode = Episode(prompt, outcome, [], min(MANY_DRAWS * size, MAX_DRAWS))
        rewards = outcomes(self.own_levels)[outcome]
        while len(prompt.results) <= episode.limit and (draws := next_draws([self.watched], prompt)):
            episode.rounds.append(draws)
            prompt.results += [(draw, rewards[n % len(rewards)]) for n, draw in enumerate(draws, len(prompt.results))]
        return episode

    def inputs(self, *arguments: Any) -> dict[str, Any]:
        prompt = arguments[0]
        return {
            "prompt.messages": prompt.messages,
            "prompt.group_size": prompt.group_size,
            "prompt.results": hash(tuple(map(id, prompt.results))),  # comparing contents each round would be slow
            "a column": self._columns,
        }
