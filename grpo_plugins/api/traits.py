"""What each kind of plugin may declare about itself. Each default is the safe assumption."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar, cast

from grpo_plugins.api.hooks import Function
from grpo_plugins.api.recipe_options import with_recipe_options
from grpo_plugins.errors import PluginError, suggest

F = TypeVar("F", bound=Function)


@dataclass(frozen=True)
class Traits:
    columns: tuple[str, ...] = ()
    """The columns that the plugin reads: of the data set, of the reward function, or `put` by an earlier plugin."""


@dataclass(frozen=True)
class GroupTraits(Traits):
    """What estimators and shapers share."""

    implements: str | None = None
    """The usual name of the plugin's formula, such as `rloo`. A host's setting may select it by that name."""
    learns_from_ties: bool = False
    """The plugin gives tied groups a signal, which filtering them would remove."""


@dataclass(frozen=True)
class EstimatorTraits(GroupTraits):
    divides_by_std: bool | None = None
    """Whether the estimator divides by the rewards' std, as a host's setting may say. None leaves that open."""
    without_std: Mapping[str, Any] = field(default_factory=dict)
    """The options that stop the estimator from dividing by the std."""
    min_group_size: int = 1
    """The smallest group that the estimator can use. A smaller one gets only zeros."""


@dataclass(frozen=True)
class ShaperTraits(GroupTraits):
    penalizes_overlong: bool = False
    """The shaper lowers the reward near the length limit, so a host's own such penalty would add to it."""
    masks_truncated: bool = False
    """The shaper mutes the responses that were cut off."""
    hints: bool = False
    """The shaper calls `groups.hint`. Unless the run names another teacher, the model itself is then the teacher."""


@dataclass(frozen=True)
class TokenTraits(Traits):
    """What losses and corrections share."""

    reference: bool = False
    """The plugin reads the reference model's log-probs."""
    teacher: bool = False
    """The plugin reads the teacher's log-probs."""
    entropy: bool = False
    """The plugin reads the entropy."""
    rollout_log_probs: bool = False
    """The plugin cannot do without the sampler's log-probs. Every correction is taken to need them."""
    reweights: bool = False
    """The plugin divides by the sampler's probability, which only one part of a method may do."""


@dataclass(frozen=True)
class CorrectionTraits(TokenTraits):
    needs_same_policy: bool = False
    """The correction masks most rows unless the sampler differs from the learner only by rounding."""


@dataclass(frozen=True)
class LossTraits(TokenTraits):
    implements: str | None = None
    """The usual name of the loss's formula, such as `gspo`. A host's setting may select it by that name."""
    zero_at_zero_advantage: bool = False
    """The loss is 0, with gradient 0, on a row with advantage 0, and its rows do not affect each other."""
    signal_columns: tuple[str, ...] | None = None
    """The columns that must also be 0 before a row with advantage 0 is skipped. None is every declared column."""
    ignores_advantages: bool = False
    """The loss never reads the advantages. As `grpo.loss`, it needs no reward, and its groups may be of one."""
    ignores_old_policy: bool = False
    """The loss is a KL term that reads neither the old log-probs nor the ratio."""
    stops_gradient: bool = False
    """The loss stops part of its gradient on purpose, so the gradient is not the slope of its value."""
    needs_off_policy: bool = False
    """The loss is plain GRPO while the ratio is 1, so it needs several updates or epochs per rollout."""
    plain_ppo: bool = False
    """The loss is PPO's clipped loss, which every host has as its default."""
    k3_beta: float | None = None
    """The loss's coefficient, if it is the plain k3 estimate of the KL."""
    clip_bounds: Mapping[str, Literal["low", "high", "dual"]] = field(default_factory=dict)
    """The options that mean the same as a host's lower clip, upper clip or dual clip."""
    gate_temperatures: Mapping[str, Literal["positive", "negative"]] = field(default_factory=dict)
    """The options that mean the same as the temperature of a host's soft gate, for each sign of the advantage."""


@dataclass(frozen=True)
class DrawTraits(Traits):
    """The traits of a sampler that edits one prompt's draws."""

    rewords: bool = False
    """The sampler draws from other wordings of the prompt."""
    anchored: bool = False
    """The sampler's reworded draws are scored on the original prompt."""
    temperatures: bool = False
    """The sampler sets temperatures."""
    own_temperature: bool = False
    """Each of the sampler's draws is scored at the temperature that it was sampled at."""
    group_factor: int = 1
    """How many times the sampler multiplies the group size."""


@dataclass(frozen=True)
class ChooserTraits(Traits):
    """The traits of a sampler that picks a step's prompts."""

    chooses: bool = False
    """Declaring this is what makes a sampler `(candidates: Candidates, *, options) -> positions`."""
    candidates: int = 1
    """How many prompts the sampler wants to see for each one that the step needs."""


@dataclass(frozen=True)
class AllocatorTraits(Traits):
    """The traits of a sampler that shares a budget of draws among a step's prompts."""

    allocates: bool = False
    """Declaring this is what makes a sampler `(pool: Pool, *, options) -> [prompts]`."""
    min_draws: int | None = None
    """The fewest draws that the sampler gives a prompt, if it promises that."""
    history: int = 0
    """How many numbers the sampler keeps for each prompt, across steps and checkpoints."""


@dataclass(frozen=True)
class RewardTraits(Traits):
    optional_columns: tuple[str, ...] = ()
    """The columns that the reward reads where the data has them."""
    needs_reference: bool = True
    """The reward cannot score a row that has no reference."""
    reference_columns: tuple[str, ...] = ("reference", "answer", "ground_truth")
    """The columns in which `prepare` looks for the reference."""
    instruction: str = ""
    """What `prepare` adds to each question."""
    check: Callable[[Mapping[str, Any]], object] | None = None
    """A function that gets the options before a run, and raises GrpoError if the reward cannot work on this machine."""
    check_reference: Callable[[Any], object] | None = None
    """A function that gets each row's reference before a run, and raises DataError if it is unusable."""


TRAITS: dict[str, type[Traits]] = {
    "estimator": EstimatorTraits,
    "shaper": ShaperTraits,
    "loss": LossTraits,
    "correction": CorrectionTraits,
    "sampler": DrawTraits,
    "sampler that chooses": ChooserTraits,
    "sampler that allocates": AllocatorTraits,
    "reward": RewardTraits,
}
_FUNCTIONS = ("check", "check_reference")
"""The traits whose value is itself a function."""
_DEFAULTS = {name: value for traits in TRAITS.values() for name, value in vars(traits()).items()}


def declare(**traits: Any) -> Callable[[F], F]:
    """Attach traits to a plugin. A trait that depends on options is given as a function of the options dict.

    A plugin with this decorator, even an empty one, also takes the recipe's options when another plugin calls it.
    """
    if unknown := sorted(traits.keys() - _DEFAULTS.keys()):
        raise PluginError(f"declare() has no trait {unknown[0]!r}. {suggest(unknown[0], _DEFAULTS)}")
    for name in ("columns", "signal_columns", "optional_columns", "reference_columns"):
        if isinstance(traits.get(name), str):
            traits[name] = (traits[name],)

    def attach(function: F) -> F:
        vars(function)["grpo_traits"] = traits
        return cast(F, with_recipe_options(function))

    return attach


def declared(function: Function, options: Mapping[str, Any]) -> dict[str, Any]:
    """What was passed to `declare`, under these options."""
    traits = getattr(function, "grpo_traits", {})
    return {
        name: value(options) if callable(value) and name not in _FUNCTIONS else value for name, value in traits.items()
    }


def traits_of(kind: str, function: Function, options: Mapping[str, Any]) -> Traits:
    """The traits of a plugin of this kind, under these options. A trait of another kind is refused."""
    values = {name: value for name, value in declared(function, options).items() if value != _DEFAULTS[name]}
    if kind == "sampler":
        kind += " that allocates" if "allocates" in values else " that chooses" if "chooses" in values else ""
    own = [trait.name for trait in fields(TRAITS[kind])]
    if foreign := sorted(values.keys() - own):
        raise PluginError(f"{foreign[0]} does not apply to this {kind}. Remove it. {suggest('', own)}")
    implied = _implied_by_name(values.get("implements"), options)
    return TRAITS[kind](**{name: value for name, value in implied.items() if name in own} | values)


def _implied_by_name(implements: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The traits that follow from a formula's usual name, so that no host has to know the name."""
    gates = {"tau_pos": "positive", "tau_neg": "negative"}
    implied: dict[str | None, dict[str, Any]] = {
        "ppo": {"plain_ppo": True},
        "k3": {"k3_beta": options.get("beta")},
        "sapo": {"gate_temperatures": {option: sign for option, sign in gates.items() if option in options}},
        "overlong": {"penalizes_overlong": True},
        "mask_truncated": {"masks_truncated": True},
    }
    return implied.get(implements, {})
