"""Refuses the keys of a recipe that nothing reads. Hydra does so on the command line, but lets a file add any key."""

import difflib
import re
from collections.abc import Callable, Iterator
from typing import Any

from grpo_plugins.dotted import flatten

Tree = dict[Any, Any]

# Each of these names a class of the user's, to which verl hands its config.
OWN_CODE = (
    "data.custom_cls.path",
    "reward.reward_manager.module.path",
    "actor_rollout_ref.rollout.agent.agent_loop_config_path",
    "actor_rollout_ref.rollout.agent.agent_loop_manager_class",
    "trainer.checkpoint_callback_class",
    "trainer.v1.sampler.custom_sampler.path",
)
NULLABLE_SECTION = re.compile(r"algorithm\.\w+|.*\.(profiler|override_\w+|\w+_kwargs)")


def key_problems(recipe: Tree, known: Tree, is_read: Callable[[str], bool]) -> Iterator[str]:
    """Compares a recipe with the `known` settings. `is_read` says whether a dotted key is of use all the same."""
    values = flatten(recipe)
    declared = recipe.get("new_keys") or []
    if not isinstance(declared, list):
        yield "`new_keys` must be a list of dotted keys, such as [data.my_key]."
        return
    runs_own_code = any(values.get(key) for key in OWN_CODE)
    interpolations = " ".join(str(value) for value in values.values() if "${" in str(value))
    for section, name, value in _misfits(recipe, known):
        key = ".".join([*section, name])
        if name in _at(known, section):
            if value is not None:
                yield f"{key} is a section of settings, and cannot be {value}."
            elif not NULLABLE_SECTION.fullmatch(key):
                yield f"The section {key} is empty. Indent its keys below it, or remove it."
        elif "." in name:
            yield f"A file nests its keys: write {key} as `{_nested(name)}`."
        elif not (key in declared or is_read(key) or _is_variable(key, name, interpolations)):
            if near := _near_matches(section, name, known):
                yield f"There is no setting {key}. Did you mean {' or '.join(near)}?"
            elif not runs_own_code:
                yield f"There is no setting {key}. If your own code reads it, add `new_keys: [{key}]` to the file."


def _misfits(recipe: Tree, known: Tree, section: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """The unknown keys, and the sections that hold a plain value. Any key may go below a null or an empty section."""
    for name, value in recipe.items():
        if name not in known:
            yield section, str(name), value
        elif isinstance(known[name], dict):
            if not isinstance(value, dict) and "${" not in str(value):
                yield section, name, value
            elif isinstance(value, dict) and known[name]:
                yield from _misfits(value, known[name], (*section, name))


def _at(tree: Tree, section: tuple[str, ...]) -> Tree:
    for name in section:
        tree = tree[name]
    return tree


def _nested(name: str) -> str:
    first, _, rest = name.partition(".")
    return f"{first}: {{{_nested(rest)}}}" if rest else f"{first}: ..."


def _is_variable(key: str, name: str, interpolations: str) -> bool:
    """Whether the recipe refers to this key, as `${key}` or, relatively, as `${.name}`."""
    return bool(re.search(rf"[{{:,]\s*({re.escape(key)}|\.+{re.escape(name)})\b", interpolations))


def _near_matches(section: tuple[str, ...], name: str, known: Tree) -> list[str]:
    """Settings of that name in other sections, and settings of a similar name in this one."""
    elsewhere = set()
    for other in flatten(known):
        if name in (parts := other.split(".")):
            elsewhere.add(".".join(parts[: parts.index(name) + 1]))
    closest = difflib.get_close_matches(".".join([*section, name]), elsewhere, n=2, cutoff=0)
    similar = difflib.get_close_matches(name.lower(), list(_at(known, section)))
    return [*closest, *(".".join([*section, other]) for other in similar)]
