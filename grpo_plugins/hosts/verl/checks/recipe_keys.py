"""The keys of a recipe file, against all that verl reads."""

import dataclasses
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

import verl
from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf

from grpo_plugins.core import recipe_files
from grpo_plugins.core.packages import BUILT_IN
from grpo_plugins.core.recipe_keys import Tree, key_problems

# What verl reads, or passes on to a library, though neither its YAML nor its dataclasses list it.
UNLISTED = (
    "ray_kwargs.ray_init.*",
    "transfer_queue.controller",
    "transfer_queue.backend.*",
    "distillation.teacher_models.*",
    "*.override_transformer_config.*",
    "*.turbo_config.*",
    "*.wrap_policy.*",
    "*_nsight_options.*",
    "*.reward_kwargs",
    "reward.timeout",
    "reward.max_concurrent",
    "reward.max_rpm",
    "reward.max_tpm",
    "reward.estimated_tokens_per_request",
    "data.cache_dir",
    "data.filter_prompts",
    "data.need_tools_kwargs",
    "trainer.remove_previous_ckpt_in_save",
)


def unread_keys(path: Path, content: DictConfig, config: DictConfig) -> list[str]:
    """Return the keys of a recipe file that verl does not read.

    `content` is the file at `path` with all that it extends, and `config` a run that uses it.
    """
    recipe: Any = OmegaConf.to_container(content)
    # The top level and the `grpo` block were checked when the file was loaded.
    known = dict.fromkeys(recipe) | _verl_settings()
    return [f"{path}: {problem}" for problem in key_problems(recipe, known, partial(_is_read, config))]


def unread_keys_of_packages(config: DictConfig) -> Iterator[str]:
    """Yield the keys that verl does not read in the files that Hydra chose from other packages."""
    for group in recipe_files.GROUPS:
        name = str(config.hydra.runtime.choices.get(group))
        for owner, path in recipe_files.definitions(group, name):
            if owner != BUILT_IN:
                yield from unread_keys(path, recipe_files.load_named(group, name), config)


@cache
def _verl_settings() -> Tree:
    """Return verl's settings for every engine.

    Those of an engine that the run does not use have a check of their own.
    """
    files = Path(verl.__file__).parent.glob("trainer/config/_generated_ppo*_trainer.yaml")
    settings: Any = OmegaConf.to_container(OmegaConf.unsafe_merge(*map(OmegaConf.load, sorted(files))))
    return settings


def _is_read(config: DictConfig, key: str) -> bool:
    if any(fnmatchcase(key, pattern) for pattern in UNLISTED):
        return True
    section, _, name = key.rpartition(".")
    target = OmegaConf.select(config, f"{section}._target_")
    return bool(target) and name in {field.name for field in dataclasses.fields(get_class(target))}
