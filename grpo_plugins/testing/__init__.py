"""Conformance checks for plugins: `check_plugin("estimator", my_estimator)`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from grpo_plugins.api import traits
from grpo_plugins.api.hooks import Function
from grpo_plugins.core.registry import HOOKS
from grpo_plugins.errors import ConfigError, PluginError, raise_all, suggest
from grpo_plugins.testing.allocators import AllocatorChecks
from grpo_plugins.testing.choosers import ChooserChecks
from grpo_plugins.testing.losses import CorrectionChecks, LossChecks
from grpo_plugins.testing.reward_functions import RewardChecks
from grpo_plugins.testing.rewards import EstimatorChecks, ShaperChecks
from grpo_plugins.testing.samplers import SamplerChecks
from grpo_plugins.testing.suite import Suite, bind

__all__ = ["check_plugin"]

SUITES: dict[type[traits.Traits], type[Suite]] = {
    traits.EstimatorTraits: EstimatorChecks,
    traits.LossTraits: LossChecks,
    traits.CorrectionTraits: CorrectionChecks,
    traits.DrawTraits: SamplerChecks,
    traits.ChooserTraits: ChooserChecks,
    traits.AllocatorTraits: AllocatorChecks,
    traits.ShaperTraits: ShaperChecks,
    traits.RewardTraits: RewardChecks,
}


def check_plugin(
    kind: str,
    plugin: str | Function,
    *,
    options: Mapping[str, Any] | None = None,
    columns: Mapping[str, Sequence[Any]] | None = None,
    rewards: Sequence[float] | None = None,
    examples: Sequence[tuple[str, Any]] = (),
    skip: Collection[str] = (),
) -> list[str]:
    """Run the checks for the plugin's kind and return their names, or raise one PluginError with every failure.

    `plugin` is a function, or the name of an installed one. `columns` gives example values for each column that it
    declares, and `rewards` the reward levels to try in place of the usual ones. `examples` gives a reward pairs of a
    good response and its reference. `skip` names checks that the plugin fails on purpose.
    """
    if kind not in HOOKS:
        raise ConfigError(f"Unknown kind {kind!r}. {suggest(str(kind), HOOKS)}")
    part = bind(kind, plugin, options or {})
    checks = SUITES[type(part.traits)]
    suite = checks(part, columns, rewards)
    if isinstance(suite, RewardChecks):
        suite.pairs = examples
    elif examples:
        raise ConfigError(f"examples are for a reward, and {part.name} is not one.")
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := sorted(skipped - set(suite.CHECKS)):
        raise ConfigError(f"There is no check {unknown[0]!r} for {part.name}. {suggest(unknown[0], suite.CHECKS)}")
    names = [name for name in suite.CHECKS if name not in skipped]
    with torch.enable_grad():
        faults = list(suite.faults(names))
        # Nothing says whether a column describes the prompt or the response, so either reading may pass.
        if faults and part.traits.columns and isinstance(suite := checks(part, columns, rewards), ShaperChecks):
            suite.columns_follow_rewards = True
            faults = min(faults, list(suite.faults(names)), key=lambda found: ("runs" in dict(found), len(found)))
    raise_all([f"{part.name} fails `{name}`: {fault}" for name, fault in faults], PluginError)
    return names
