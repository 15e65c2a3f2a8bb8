"""From recipes and overrides with several values to the arms of a sweep."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep, ValueType
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf

from grpo_plugins.core.recipe_files import load_recipe, recipe_names
from grpo_plugins.core.recipe_yaml import read_yaml
from grpo_plugins.dotted import flatten
from grpo_plugins.errors import ConfigError

MAX_ARMS = 200
MAX_NAME = 100


@dataclass(frozen=True)
class Arm:
    name: str
    """The arm's name, which is also that of its folder."""
    recipe: str
    overrides: tuple[str, ...]

    def settings(self) -> dict[str, str]:
        """What the user wrote for this arm, in a file or on the command line, by dotted key."""
        in_file = {} if self.recipe in recipe_names() else OmegaConf.to_container(read_yaml(Path(self.recipe)))
        settings = {key: str(value) for key, value in flatten(in_file).items()}
        for line in self.overrides:
            key, _, value = line.lstrip("+").partition("=")
            settings[key] = value
        return settings


class Choice(NamedTuple):
    """One value of one override."""

    key: str
    line: str
    label: str
    """What the choice adds to the arm's name: nothing, if the override has one value."""


def plan_arms(recipes: str, overrides: Sequence[str]) -> list[Arm]:
    """Each recipe with each combination of values. An arm leaves out the options of plugins that it does not use."""
    names = [recipes] if Path(recipes).is_file() else [name.strip() for name in recipes.split(",")]
    parsed = [_parse(line) for line in overrides]
    for key, count in Counter(override.key_or_group for override in parsed).items():
        if count > 1 and any(override.is_sweep_override() for override in parsed if override.key_or_group == key):
            raise ConfigError(f"{key} is given twice, and only the last would count.")
    axes = [_choices(override, parsed) for override in parsed]
    if len(names) * math.prod(map(len, axes)) > MAX_ARMS:
        raise ConfigError(f"A sweep may have {MAX_ARMS} arms at most.")
    arms = []
    for recipe in names:
        block = load_recipe(recipe).grpo
        for choices in itertools.product(*axes):
            plugins = _plugins(block, choices)
            used = [choice for choice in choices if _owner(choice.key) in (None, *plugins)]
            arms.append(Arm(_name(recipe, used), recipe, tuple(choice.line for choice in used)))
    arms = list(dict.fromkeys(arms))
    for choice in itertools.chain(*axes):
        if not any(choice.line in arm.overrides for arm in arms):
            raise ConfigError(f"{choice.line} has no effect, since no arm uses the plugin {_owner(choice.key)}.")
    for name, count in Counter(arm.name for arm in arms).items():
        if count > 1:
            raise ConfigError(f"Two arms would be named {name}. Give the recipe files different names.")
    return arms


def _parse(line: str) -> Override:
    try:
        override = OverridesParser.create().parse_overrides([line])[0]
    except HydraException as error:
        raise ConfigError(f"Cannot read the override {line}: {str(error).splitlines()[0]}") from None
    if override.key_or_group == "seed":
        raise ConfigError(f"Leave out {line}: use --seeds.")
    return override


def _choices(override: Override, every: Sequence[Override]) -> list[Choice]:
    key, line = override.key_or_group, str(override.input_line)
    if not override.is_sweep_override():
        return [Choice(key, line, label="")]
    if override.value_type in (ValueType.GLOB_CHOICE_SWEEP, ValueType.INTERVAL_SWEEP):
        raise ConfigError(f"{line}: list the values, as in {key}=a,b.")
    if isinstance(sweep := override.value(), RangeSweep):
        _check_range(line, sweep)
    short = key.rpartition(".")[2]
    if sum(other.is_sweep_override() and other.key_or_group.rpartition(".")[2] == short for other in every) > 1:
        short = key
    values = list(override.sweep_string_iterator())
    if not values:
        raise ConfigError(f"{line} has no values.")
    return [Choice(key, f"{override.get_key_element()}={value}", f"{short}-{value}") for value in values]


def _check_range(line: str, sweep: RangeSweep) -> None:
    """Refuse a range that is too long. It is counted here, since Hydra builds the whole of a range that it shuffles."""
    try:
        count = len(list(itertools.islice(sweep.range(), MAX_ARMS + 1)))
    except (HydraException, ValueError, ArithmeticError):
        raise ConfigError(f"{line}: a range needs numbers, and a step that is not 0.") from None
    if count > MAX_ARMS:
        raise ConfigError(f"{line}: a sweep may have {MAX_ARMS} arms at most.")


def _owner(key: str) -> str | None:
    """The plugin whose option this is."""
    return key.split(".")[2] if key.startswith("grpo.options.") else None


def _plugins(block: DictConfig, choices: Sequence[Choice]) -> set[str]:
    """The names of the plugins that a recipe's `grpo` block selects, under these overrides."""
    selection = {str(kind): OmegaConf.select(block, str(kind), throw_on_resolution_failure=False) for kind in block}
    for choice in choices:
        if (kind := choice.key.removeprefix("grpo.")) in selection:
            selection[kind] = _parse(choice.line).value()
    names: set[str] = set()
    for selected in selection.values():  # the keys that name no plugin do no harm here
        names.update(map(str, selected if isinstance(selected, list | ListConfig) else [selected]))
    return names


def _name(recipe: str, choices: Sequence[Choice]) -> str:
    start = recipe.replace("/", "-") if recipe in recipe_names() else Path(recipe).stem
    wanted = "_".join([start, *(choice.label for choice in choices if choice.label)])
    name = re.sub(r"[^\w.+-]+", "-", wanted).strip("-.")
    if name == wanted and len(name) <= MAX_NAME:
        return name
    # Two values may differ only in what a folder's name cannot hold.
    return f"{name[:MAX_NAME]}-{hashlib.sha256(wanted.encode(errors='replace')).hexdigest()[:6]}"
