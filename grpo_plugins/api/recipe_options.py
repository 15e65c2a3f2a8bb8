"""Gives a plugin the recipe's options when another plugin calls it, as in `ppo(tokens)`."""

import functools
import inspect
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from grpo_plugins.api.hooks import Function


@dataclass
class RecipeOptions:
    """One method's `grpo.options`, validated, for every plugin that has an entry there."""

    given: dict[Function, Mapping[str, Any]] = field(default_factory=dict)
    taken: dict[Function, dict[str, Any]] = field(default_factory=dict)
    """The options that a call from another plugin has left out so far, and so took from the recipe."""


in_force: ContextVar[RecipeOptions | None] = ContextVar("recipe_options", default=None)
"""The options of the method that is calling one of its plugins, and None between calls."""


def with_recipe_options(function: Function) -> Function:
    """The same plugin, except that an option that its caller leaves out is the recipe's, where there is one."""
    if inspect.iscoroutinefunction(function):  # callers tell these apart, which a wrapper would prevent
        return function

    @functools.wraps(function)
    def plugin(*arguments: Any, **options: Any) -> Any:
        recipe = in_force.get()
        if recipe and (
            rest := {key: value for key, value in recipe.given.get(plugin, {}).items() if key not in options}
        ):
            recipe.taken.setdefault(plugin, {}).update(rest)
            options |= rest
        return function(*arguments, **options)

    return plugin
