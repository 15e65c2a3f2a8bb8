"""The built-in reward and advantage shapers."""

from collections.abc import Callable

from grpo_plugins import hookimpl
from grpo_plugins.shapers.drop_ties import drop_ties
from grpo_plugins.shapers.group_length import group_length
from grpo_plugins.shapers.mark_ties import mark_ties
from grpo_plugins.shapers.mask_truncated import mask_truncated
from grpo_plugins.shapers.max_variance import max_variance
from grpo_plugins.shapers.overlong import overlong
from grpo_plugins.shapers.prospect import prospect
from grpo_plugins.shapers.show_solution import show_solution
from grpo_plugins.shapers.whiten import whiten


@hookimpl
def grpo_shapers() -> list[Callable]:
    return [drop_ties, group_length, mark_ties, mask_truncated, max_variance, overlong, prospect, show_solution, whiten]
