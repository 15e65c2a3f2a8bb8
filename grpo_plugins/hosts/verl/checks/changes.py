"""What a recipe changes in the run that the same command would give without it."""

from collections.abc import Collection, Iterator
from typing import Any

from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from grpo_plugins.core.method import Method
from grpo_plugins.core.recipe_files import GROUPS, OWN_RECIPE
from grpo_plugins.dotted import flatten
from grpo_plugins.hosts.verl.checks.advice import paste, written
from grpo_plugins.hosts.verl.checks.typed_keys import command_line, key_of
from grpo_plugins.hosts.verl.overlap import overlaps
from grpo_plugins.hosts.verl.settings import ACTOR, ROLLOUT, get

TRAINER_MODE = "trainer.v1.trainer_mode"
# What every recipe sets outside the `grpo` block, with verl's defaults.
SET_BY_RECIPES: dict[str, tuple] = {
    "seed": (None,),
    "algorithm.adv_estimator": ("gae", "grpo"),
    TRAINER_MODE: ("sync",),
    "trainer.v1.sampler.max_off_policy_strategy": ("drop",),
    "trainer.v1.sampler.poll_interval": (2.0,),
    f"{ACTOR}.use_kl_loss": (False,),
    f"{ACTOR}.ppo_mini_batch_size": (256,),
    f"{ROLLOUT}.n": (1,),
}
# The parts of a method that no key of verl's stands for.
ADDITIONS = ("samplers", "shapers", "advantage_shapers", "kl", "rollout_weight_cap", "corrections")


def without_recipe(config: DictConfig) -> DictConfig | None:
    """Compose the same command without its recipe.

    Return None outside Hydra, or if the recipe is part of the user's own config.
    """
    typed, choices = command_line(config), config.hydra.runtime.choices
    recipes = [line for line in typed if key_of(line) in ("recipe", "papers", OWN_RECIPE)]
    if not GlobalHydra.instance().is_initialized() or not any(line.startswith("+") for line in recipes):
        return None
    lines = [line for line in command_line(config, "hydra") if key_of(line) == "hydra.searchpath"]
    for line in typed:
        key = key_of(line)
        if line in recipes:
            continue
        if key in choices and (line.startswith("+") or key not in GROUPS):  # our groups' defaults go with the recipe
            lines.append(line)
        elif key not in choices and not line.startswith("~"):
            lines.append(f"++{line.lstrip('+')}")  # the key may be one that only the recipe has
    return compose(config.hydra.job.config_name, lines)


def replaced_choices(config: DictConfig, before: DictConfig, typed: Collection[str]) -> Iterator[str]:
    """Refuse a value in the user's own config files that a recipe on the command line would replace."""
    for key, defaults in SET_BY_RECIPES.items():
        theirs, ours = get(before, key), get(config, key)
        if key not in typed and theirs not in (*defaults, ours):
            yield (
                f"Your config sets {key}={written(theirs)}, which the recipe replaces with {written(ours)}. "
                f"Remove it there, or keep it with {paste(config, {key: theirs})}."
            )


def describe_changes(config: DictConfig, before: DictConfig, method: Method) -> list[str]:
    # Unresolved, so that the many keys that only follow another are left out.
    old, new = (flatten(OmegaConf.to_container(tree)) for tree in (before, config))
    changed: dict[str, Any] = {key: get(config, key) for key in old if key in new and old[key] != new[key]}
    changed.pop(TRAINER_MODE, None)
    if method.config.trainer == "sync":  # none of these changes what it trains on
        changed = {key: value for key, value in changed.items() if not key.startswith("trainer.v1.")}
    for key, agreeing, _ in overlaps(config, method):
        changed[key] = get(before, key) if get(before, key) in agreeing else agreeing[0]
    lines = [
        f"{key}: {written(get(before, key))} -> {written(value)}"
        for key, value in changed.items()
        if value != get(before, key)
    ]
    lines += [f"grpo.{key}: adds {written(value)}" for key in ADDITIONS if (value := getattr(method.config, key))]
    if not lines:
        return ["The recipe changes none of your settings."]
    return ["The recipe changes these settings:", *(f"  {line}" for line in lines)]
