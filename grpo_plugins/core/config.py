"""The `grpo:` block of a recipe, and its resolution into plugins with validated options."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from grpo_plugins.api.options import STRICT, Count, Fraction, Positive, option_values, validate
from grpo_plugins.api.recipe_options import RecipeOptions
from grpo_plugins.api.traits import (
    AllocatorTraits,
    ChooserTraits,
    CorrectionTraits,
    DrawTraits,
    EstimatorTraits,
    LossTraits,
    ShaperTraits,
    Traits,
    traits_of,
)
from grpo_plugins.core.aggregation import Aggregation
from grpo_plugins.core.registry import Bound, Registry
from grpo_plugins.errors import GrpoError, PluginError, raise_all, suggest

IMPLIED_CAP = 2.0
"""The cap of MDP-GRPO's code for several temperatures, and verl's for stale rows."""


class DynamicSampling(BaseModel):
    model_config = STRICT

    metric: str = "acc"
    max_rounds: Count = 10


class TeacherConfig(BaseModel):
    model_config = STRICT

    model: Annotated[str, Field(min_length=1)] | None = None
    temperature: Positive | None = None
    """The teacher's temperature. None is the student's, so that a teacher which equals the student teaches nothing."""


class MethodConfig(BaseModel):
    model_config = STRICT

    samplers: list[str] = []
    shapers: list[str] = []
    estimator: str = "zscore"
    advantage_shapers: list[str] = []
    loss: str = "ppo"
    kl: str | None = None
    kl_row_share: Annotated[Fraction, Field(gt=0)] = 1.0
    aggregation: Aggregation = "seq-mean-token-mean"
    length_normalizer: Positive | None = None
    rollout_weight_cap: Positive | None = None
    corrections: list[str] = []
    dynamic_sampling: DynamicSampling | None = None
    teacher: TeacherConfig = TeacherConfig()
    updates_per_rollout: Count = 1
    trainer: Literal["sync", "colocate_async", "separate_async"] = "sync"
    skip_dead_work: bool = True
    options: dict[str, dict[str, Any]] = {}


@dataclass(frozen=True)
class Parts:
    """A method's plugins. The estimator or loss is None where the config names one of the host's own."""

    choosers: list[Bound[ChooserTraits]]
    allocator: Bound[AllocatorTraits] | None
    draw_samplers: list[Bound[DrawTraits]]
    shapers: list[Bound[ShaperTraits]]
    estimator: Bound[EstimatorTraits] | None
    advantage_shapers: list[Bound[ShaperTraits]]
    loss: Bound[LossTraits] | None
    kl: Bound[LossTraits] | None
    corrections: list[Bound[CorrectionTraits]]
    recipe: RecipeOptions

    @property
    def samplers(self) -> list[Bound[Traits]]:
        """The samplers of all three forms, in the order in which they run."""
        return [part for part in (*self.choosers, self.allocator, *self.draw_samplers) if part]

    def all(self) -> list[Bound[Traits]]:
        every = [*self.samplers, *self.shapers, self.estimator, *self.advantage_shapers, self.loss, self.kl]
        return [part for part in (*every, *self.corrections) if part]

    def declaring(self, trait: str) -> list[str]:
        """The names of the plugins that have this trait."""
        return [part.name for part in self.all() if getattr(part.traits, trait, None)]


def parse_config(block: Mapping[str, Any]) -> MethodConfig:
    problems: list[str] = []
    config = validate(MethodConfig, block, "grpo", problems)
    raise_all(problems)
    assert config is not None
    return config


def bind_parts(config: MethodConfig, registry: Registry, host_names: Mapping[str, Collection[str]]) -> Parts:
    """Look up every name and validate every option. Raises one error with all the faults."""
    problems: list[str] = []
    plugin_faults: list[PluginError] = []
    recipe = RecipeOptions()

    def bind(key: str, kind: str, name: str) -> Bound | None:
        theirs = host_names.get(key, ())
        if name in theirs and name not in registry.names(kind):
            return None
        try:
            plugin = registry.get(kind, name, theirs)
        except GrpoError as error:
            problems.append(f"grpo.{key}: {error}")
            if isinstance(error, PluginError):
                plugin_faults.append(error)
            return None
        options = validate(plugin.options, config.options.get(name, {}), f"grpo.options.{name}", problems)
        if options is None:
            return None
        values = recipe.given[plugin.function] = option_values(options)
        try:
            return Bound(name, plugin.function, values, traits_of(kind, plugin.function, values), recipe)
        except PluginError as error:
            problems.append(f"grpo.{key}: in the @declare of {name}, {error}")
            plugin_faults.append(error)
            return None

    def bind_each(key: str, kind: str) -> list[Bound]:
        names = getattr(config, key)
        if len(set(names)) < len(names):
            problems.append(f"grpo.{key}={names} names a plugin twice.")
        return [part for name in names if (part := bind(key, kind, name))]

    samplers = bind_each("samplers", "sampler")
    allocators = [part for part in samplers if isinstance(part.traits, AllocatorTraits)]
    if len(allocators) > 1:
        problems.append(f"{allocators[0].name} and {allocators[1].name} both decide the group sizes. Keep one of them.")
    parts = Parts(
        choosers=[part for part in samplers if isinstance(part.traits, ChooserTraits)],
        allocator=allocators[0] if allocators else None,
        draw_samplers=[part for part in samplers if isinstance(part.traits, DrawTraits)],
        shapers=bind_each("shapers", "shaper"),
        estimator=bind("estimator", "estimator", config.estimator),
        advantage_shapers=bind_each("advantage_shapers", "shaper"),
        loss=bind("loss", "loss", config.loss),
        kl=bind("kl", "loss", config.kl) if config.kl else None,
        corrections=bind_each("corrections", "correction"),
        recipe=recipe,
    )
    # Options of plugins that are not selected may stay, for sweeps and for plugins that call them, but must be right.
    for name in sorted(config.options.keys() - selected_names(config)):
        owners = [plugin for plugin in registry.all() if plugin.name == name]
        if not owners:
            problems.append(f"grpo.options.{name} names no plugin. {suggest(name, registry.names())}")
        elif all(owner.kind == "reward" for owner in owners):
            problems.append(
                f"grpo.options.{name} has no effect, since {name} is a reward. Its options go in a source's `options`, "
                "or in reward.custom_reward_function.reward_kwargs."
            )
        elif len(owners) == 1:
            options = validate(owners[0].options, config.options[name], f"grpo.options.{name}", problems)
            recipe.given[owners[0].function] = option_values(options) if options else {}
    if plugin_faults:
        raise_all(problems, PluginError)
    raise_all(problems + _contradictions(config, parts))
    return parts


def selected_names(config: MethodConfig) -> set[str]:
    names = {*config.samplers, *config.shapers, config.estimator, *config.advantage_shapers, config.loss, config.kl}
    return {name for name in names if name} | set(config.corrections)


def weight_cap(config: MethodConfig, parts: Parts, stale_rows: bool = False) -> float | None:
    """The configured cap, or the one that rows from another policy imply if no plugin corrects for that.

    `stale_rows` says that the host trains on rows from older weights, and does not correct them itself.
    """
    mismatch = _other_temperatures(parts) or (stale_rows and not parts.declaring("anchored"))
    return config.rollout_weight_cap or (IMPLIED_CAP if mismatch and not parts.declaring("reweights") else None)


def _other_temperatures(parts: Parts) -> bool:
    """Whether rows are sampled at one temperature and scored at another."""
    return any(part.traits.temperatures and not part.traits.own_temperature for part in parts.draw_samplers)


def _contradictions(config: MethodConfig, parts: Parts) -> list[str]:
    problems = []
    if config.length_normalizer and config.aggregation != "seq-mean-token-sum-norm":
        problems.append(
            f"grpo.length_normalizer has no effect under grpo.aggregation={config.aggregation}. "
            "Remove it, or use seq-mean-token-sum-norm."
        )
    for name in parts.declaring("learns_from_ties"):
        if config.dynamic_sampling:
            problems.append(
                f"grpo.dynamic_sampling drops tied groups, which {name} exists to learn from. "
                "Set grpo.dynamic_sampling=null."
            )
    if config.kl_row_share < 1 and not (parts.estimator and parts.loss):
        problems.append("grpo.kl_row_share weights rows by their advantage, so it needs plugins as estimator and loss.")
    if parts.allocator and config.dynamic_sampling:
        problems.append(
            f"{parts.allocator.name} spends a fixed budget, which grpo.dynamic_sampling would exceed. "
            "Use one of the two."
        )
    return problems + _correction_problems(config, parts) + _teacher_problems(config, parts)


def _teacher_problems(config: MethodConfig, parts: Parts) -> list[str]:
    problems = []
    if not parts.declaring("teacher"):
        given = [f"grpo.teacher.{name}" for name in config.teacher.model_dump(exclude_none=True)]
        problems += [
            f"{name} has no effect, since grpo.loss={config.loss} reads no teacher. Use the recipe opd, grpo_opd or "
            "rlsd, or remove it."
            for name in given + parts.declaring("hints")
        ]
    for loss in (parts.loss, parts.kl):
        if config.kl_row_share < 1 and loss and loss.traits.teacher and not loss.traits.zero_at_zero_advantage:
            problems.append(f"grpo.kl_row_share would leave out rows that {loss.name} learns from. Set it to 1.")
    if parts.loss and parts.loss.traits.ignores_advantages:
        unused = [part.name for part in parts.shapers if part.traits.penalizes_overlong]
        unused += [config.estimator] * (config.estimator != MethodConfig().estimator)
        problems += [f"{name} has no effect, since {config.loss} is set to use no reward." for name in unused]
    return problems


def _correction_problems(config: MethodConfig, parts: Parts) -> list[str]:
    problems = []
    weighting = parts.declaring("reweights")
    if config.rollout_weight_cap:
        weighting.append("grpo.rollout_weight_cap")
    if len(weighting) > 1:
        problems.append(f"{' and '.join(weighting)} would each divide by the sampler's probability. Keep one of them.")
    if (strict := parts.declaring("needs_same_policy")) and (config.trainer != "sync" or _other_temperatures(parts)):
        cause = "another temperature" if config.trainer == "sync" else f"older weights (grpo.trainer={config.trainer})"
        problems.append(
            f"{strict[0]} allows the sampler to differ only by rounding, so it would throw away most rows, which come "
            f"from {cause}. Widen its bounds in grpo.options.{strict[0]}, or use grpo.rollout_weight_cap in its place."
        )
    readers = parts.declaring("rollout_log_probs") + [part.name for part in parts.corrections]
    anchored = parts.declaring("anchored")
    if anchored and readers:
        problems.append(
            f"{readers[0]} would compare log-probs across two prompts under the anchored sampler {anchored[0]}. "
            "Use one of the two, or turn the anchor off."
        )
    if anchored and weight_cap(config, parts):
        fix = (
            "Set grpo.rollout_weight_cap=null"
            if config.rollout_weight_cap
            else "It is implied by scoring at one temperature: set the temperature sampler's own_temperature=true"
        )
        problems.append(
            f"The rollout weight cap would be a ratio across two prompts under the anchored sampler {anchored[0]}. "
            f"{fix}, or turn the anchor off."
        )
    return problems
