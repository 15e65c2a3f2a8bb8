"""The `${grpo_...}` functions with which the recipes derive verl's keys."""

import copy
import os
from pathlib import Path
from typing import Any

import ray
import verl
from omegaconf import DictConfig, OmegaConf

from grpo_plugins.core.gpu_pools import nodes_left_to_the_learner, trainer_mode
from grpo_plugins.core.registry import installed
from grpo_plugins.core.sources import sources_of
from grpo_plugins.hosts.common.versions import require_allowed
from grpo_plugins.hosts.verl.settings import method_of, mini_batch_size, updates_per_rollout


def _trainer(mode: str, *, _root_: DictConfig) -> str:
    require_allowed("verl", verl.__version__)
    # Importing it registers it, in the process that resolves the key and only in runs that use it.
    from grpo_plugins.hosts.verl.evaluation.trainer import EVALUATION_TRAINER
    from grpo_plugins.hosts.verl.trainer import TRAINER_NAMES

    name = EVALUATION_TRAINER if "evaluation" in _root_ else TRAINER_NAMES.get(mode, mode)  # `eval` adds that section
    # verl resolves this in the actor that is about to train. A launch from Python has met no callback by then.
    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        from grpo_plugins.hosts.verl.checks.preflight import checked_method

        # The checks read this key too, so they get a copy in which it is resolved.
        resolved = copy.deepcopy(_root_)
        resolved.trainer.v1.trainer_mode = name
        checked_method(resolved)
    return name


def _if_separate(value: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    return value if trainer_mode(_root_) == "separate_async" else otherwise


def _needs_reference(*names: str | None, _root_: DictConfig) -> bool:
    return bool(installed().names("loss") & set(names)) and method_of(_root_).declares("reference")


def _toy(task: str, asset: str) -> str:
    from grpo_plugins.toys.assets import toy_asset

    return str(toy_asset(task, asset))


def _ray_address() -> str:
    # The trainer resolves this again, in a worker. Only a private Ray's workers inherit the launcher's variables.
    joined = ray.is_initialized() and not os.getenv("GRPO_PLUGINS_LOCAL_RAY")
    return "auto" if joined else os.getenv("RAY_ADDRESS") or "local"


def _files_of_sources(kind: str, otherwise: Any, *, _root_: DictConfig) -> Any:
    sources = sources_of(_root_).values()
    return OmegaConf.create([file for source in sources for file in getattr(source, kind)]) if sources else otherwise


def _val_files(train: Any) -> Any:
    """The validation split that `prepare` writes beside each training file."""
    if train is None or isinstance(train, str):
        return train and str(Path(train).with_suffix(".val.parquet"))
    return OmegaConf.create([_val_files(path) for path in train])


def register() -> None:
    resolvers: dict[str, Any] = {
        "grpo_trainer": _trainer,
        "grpo_needs_reference": _needs_reference,
        "grpo_mini_batch": mini_batch_size,
        "grpo_updates": lambda _root_: updates_per_rollout(_root_),
        "grpo_nodes_left": lambda nodes, gpus, _root_: nodes_left_to_the_learner(_root_, nodes, gpus),
        "grpo_if_separate": _if_separate,
        "grpo_teacher_gpus": lambda _root_: _root_.distillation.n_gpus_per_node * _root_.distillation.enabled,
        "grpo_sum": lambda *numbers: sum(numbers),
        "grpo_epochs": lambda steps: steps or 1,  # enough for the steps, if they are given
        "grpo_poll_interval": lambda prompts, n: min(max(prompts * n / 10_000, 0.05), 2.0),
        "grpo_toy": _toy,
        "grpo_sources": _files_of_sources,
        "grpo_val_files": _val_files,
        "grpo_ray_address": _ray_address,
        "grpo_if_local": lambda value, _parent_: value if _parent_.address == "local" else None,
        "grpo_ray_cpus": lambda ranks: ranks and 3 * ranks + 3,
        "grpo_token_budget": lambda least, *lengths: max(least, sum(lengths)),
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)
