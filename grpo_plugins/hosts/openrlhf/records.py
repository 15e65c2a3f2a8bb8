"""What travels between OpenRLHF's trainer and its rollout engines, in the place of a prompt's label."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from grpo_plugins.api.draws import Draw, Messages
from grpo_plugins.core.config import MethodConfig
from grpo_plugins.core.method import Method


@dataclass(frozen=True)
class Run:
    """What the agent must know of the command line, which OpenRLHF does not give it."""

    config: str
    """The `grpo:` block as JSON. Each process builds the method from its own plugins; no function is pickled."""
    response_budget: int
    prompt_budget: int
    rows_per_prompt: int
    reward_urls: tuple[str, ...]
    seed: int

    @property
    def method(self) -> Method:
        return _method(self.config, self.response_budget)

    @property
    def group_size(self) -> int:
        return self.rows_per_prompt // self.method.group_factor


@cache
def _method(config: str, response_budget: int) -> Method:
    return Method(MethodConfig.model_validate_json(config), response_budget=response_budget)


@dataclass
class Request:
    """One prompt, on its way to the agent."""

    run: Run
    messages: Messages
    label: Any
    """The value in the column --data.label_key."""
    columns: Mapping[str, Any]
    training: bool
    position: int = 0
    """How many prompts went out before this one."""


@dataclass
class Outcome:
    """One response, on its way back."""

    position: int
    draw: Draw
    reward: float | None
    failure: str | None
    """Why the reward is None."""
    extras: Mapping[str, Any]
    """What else the reward function reported."""
    columns: Mapping[str, Any]
    reports: Mapping[str, float] = field(default_factory=dict)
    """The samplers' metrics for the whole group."""
