"""Calls a method once on made-up rows, to learn before a run what its plugins do and do not declare."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch

from grpo_plugins.api.draws import Prompt
from grpo_plugins.api.record import StepNotGiven
from grpo_plugins.core.method import Method
from grpo_plugins.errors import ConfigError


@dataclass
class Rehearsal:
    puts: set[str] | None = None
    """The columns that plugins `put`. None if the made-up rows did not suit one of them."""
    needs: list[str] = field(default_factory=list)
    """Which plugins read the step or keep a state, in words, for a host that can give neither."""
    passed_on: dict[str, Any] = field(default_factory=dict)
    """The recipe's options that reach a plugin through another one that calls it, by their dotted keys."""


@lru_cache(maxsize=8)
def rehearse(method: Method) -> Rehearsal:
    """Call each of the method's plugins once. Raise ConfigError if one finds that its options do not fit the run."""
    method, found = copy.copy(method), Rehearsal()
    method.state = {}
    rows = max(2, method.parts.estimator.traits.min_group_size if method.parts.estimator else 1)
    ones = torch.ones(rows, 1)
    columns: defaultdict = defaultdict(lambda: [1] * rows)

    def estimate(step: int | None) -> None:
        rewards = [0] + [1] * (rows - 1)
        turns = defaultdict(lambda: [[1]] * rows, reward=[[reward] for reward in rewards])
        result = method.estimate(rewards, [0] * rows, [1] * rows, [0] * rows, columns, step=step, turns=turns)
        found.puts = set(result.columns)

    def loss(step: int | None) -> None:
        named = {name: ones for part in method.loss_parts for name in part.traits.columns}
        method.loss(-ones, -ones, ones, ones, ones[:, 0], -ones, -ones, ones, named, step, -ones)

    def draws(step: int | None) -> None:
        method.draws(Prompt([{"role": "user", "content": "?"}], rows), rows, step)

    for call in (estimate, loss, draws):
        try:
            try:
                call(None)
            except StepNotGiven as error:
                found.needs.append(f"{error.plugin} reads the step")
                call(1)
        except ConfigError:
            if call is estimate:
                raise
        except Exception:  # the made-up rows need not suit it
            continue
    found.needs += [f"{name} keeps a state" for name, state in method.state.items() if state]
    for function, options in method.parts.recipe.taken.items():
        found.passed_on |= {f"grpo.options.{function.__name__}.{name}": value for name, value in options.items()}
    return found
