"""Runs one round of a method's samplers, and checks what they return."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from grpo_plugins.api.candidates import Candidates
from grpo_plugins.api.draws import Draw, Prompt, derive_seed
from grpo_plugins.api.pool import Pool
from grpo_plugins.core.registry import Bound
from grpo_plugins.errors import PluginError

MAX_DRAWS = 4096
"""The most draws for one prompt in a rollout. A sampler that asks for more is taken to be one that never ends."""


def next_draws(samplers: Sequence[Bound], prompt: Prompt, count: int | None = None) -> list[Draw]:
    """Return a round's draws, made from `count` plain ones.

    By default that is `group_size` in the first round, and then 0.
    """
    done = len(prompt.results)
    if count is None:
        count = 0 if done else prompt.group_size
    draws = [Draw()] * count
    for sampler in samplers:
        draws = sampler(prompt, list(draws))
        if not isinstance(draws, list) or not all(isinstance(draw, Draw) for draw in draws):
            raise PluginError(f"{sampler.name} must return a list of Draw.")
        if done + len(draws) > MAX_DRAWS:
            raise PluginError(f"{sampler.name} asked for more than {MAX_DRAWS} responses to one prompt.")
        if not sampler.traits.temperatures and _sets_temperatures(samplers, sampler, draws):
            raise PluginError(f"{sampler.name} sets temperatures, so it must declare temperatures=True.")
    return [
        draw if draw.seed is not None else replace(draw, seed=derive_seed(prompt.seed, done + number))
        for number, draw in enumerate(draws)
    ]


def _sets_temperatures(samplers: Sequence[Bound], sampler: Bound, draws: list[Draw]) -> bool:
    earlier = samplers[: samplers.index(sampler)]
    return any(draw.temperature is not None for draw in draws) and not any(s.traits.temperatures for s in earlier)


def next_allocation(sampler: Bound, pool: Pool) -> list[int]:
    """Return each prompt's draws for one round.

    Every round but the last spends some of the budget, so the rounds end.
    """
    counts = sampler(pool)
    if not isinstance(counts, Tensor) or counts.shape != pool.drawn.shape or counts.is_floating_point():
        raise PluginError(f"{sampler.name} must return a tensor with one whole number per prompt.")
    if (counts < 0).any():
        raise PluginError(f"{sampler.name} allocated {int(counts.min())} draws to a prompt.")
    if not pool.history.isfinite().all():
        raise PluginError(f"{sampler.name} wrote a value that is not finite into the history.")
    pool.drawn = pool.drawn + counts
    if not 0 < pool.drawn.sum() <= pool.budget:
        raise PluginError(f"{sampler.name} allocated {int(pool.drawn.sum())} draws, not 1 to {pool.budget}.")
    pool.round += 1
    return counts.long().tolist()


def preferred(sampler: Bound, candidates: Candidates) -> list[int]:
    """The positions of the candidates that the sampler accepts, best first."""
    chosen = sampler(candidates)
    if not isinstance(chosen, Tensor) or chosen.ndim != 1 or chosen.is_floating_point() or chosen.dtype == torch.bool:
        raise PluginError(f"{sampler.name} must return a tensor of positions, as nonzero() or argsort() gives them.")
    positions = chosen.tolist()
    if len(set(positions) & set(range(len(candidates.waited)))) < len(positions):
        raise PluginError(f"{sampler.name} returned a position twice, or one that no candidate has.")
    return positions
