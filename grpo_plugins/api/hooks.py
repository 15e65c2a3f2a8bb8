"""The pluggy hooks, one for each kind of plugin."""

from collections.abc import Callable, Iterable
from typing import Any

import pluggy

PROJECT = "grpo_plugins"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

Function = Callable[..., Any]


@hookspec
def grpo_estimators() -> Iterable[Function] | None:
    """Functions `(groups: Groups, *, options) -> [groups, size]` that turn rewards into advantages."""


@hookspec
def grpo_losses() -> Iterable[Function] | None:
    """Functions `(tokens: Tokens, *, options) -> [rows, width]` that give a loss per token."""


@hookspec
def grpo_corrections() -> Iterable[Function] | None:
    """Functions `(tokens: Tokens, *, options) -> [rows, width]` that weight any policy loss for the sampler."""


@hookspec
def grpo_samplers() -> Iterable[Function] | None:
    """Functions `(prompt: Prompt, draws: list[Draw], *, options) -> list[Draw]` that decide what to sample.

    One that declares `allocates` is `(pool: Pool, *, options) -> [prompts]` instead, and one that declares
    `chooses` is `(candidates: Candidates, *, options) -> positions`.
    """


@hookspec
def grpo_shapers() -> Iterable[Function] | None:
    """Functions `(groups: Groups, *, options) -> [groups, size]` that edit rewards or advantages."""


@hookspec
def grpo_rewards() -> Iterable[Function] | None:
    """Functions `(response, reference, *, options)`, plain or async, that give a number or a dict of parts.

    One with a third parameter also gets the `Sample`.
    """
