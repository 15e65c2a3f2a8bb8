"""Finds the training files whose wording raw problems should take, in the settings of verl runs."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from grpo_plugins.core.rewards import plugin_name
from grpo_plugins.core.sources import sources_of
from grpo_plugins.data.settings import Task
from grpo_plugins.errors import ConfigError
from grpo_plugins.evaluation.subject import Subject
from grpo_plugins.evaluation.wording import Wording, wording_of
from grpo_plugins.hosts.verl.reward_plugins import OUR_REWARDS
from grpo_plugins.toys.assets import located


def shared_wording(subjects: Mapping[str, Subject], task: Task | None) -> Wording:
    """Return the wording with which the runs were trained for this task. Their base model is given the same."""
    read = cache(wording_of)  # The seeds of a sweep share their files.
    by_run = {
        label: read(
            _training_files(each.run_settings, task), task, each.run_settings["data"].get("prompt_key", "prompt")
        )
        for label, each in subjects.items()
        if each.run and each.run_settings
    }
    labels = {wording.texts: label for label, wording in by_run.items()}
    if len(labels) > 1:
        listed = "".join(f"\n  {label}: {texts}" for texts, label in labels.items())
        raise ConfigError(
            f"The runs would word raw problems differently, so their scores could not be compared:{listed}\n"
            "Choose one wording for all: run `prepare` with --instruction and --system-prompt, and evaluate its file."
        )
    return min(by_run.values(), key=lambda wording: wording.is_the_runs, default=wording_of((), task))


def _training_files(settings: dict[str, Any], task: Task | None) -> tuple[Path, ...]:
    """Return the run's files for this task. An instruction that was written for another reward would not suit it."""
    if sources := sources_of(settings).values():
        names = [
            name for each in sources if Task.__members__.get(str(each.reward)) == task for name in each.training_files
        ]
    else:
        function = settings["reward"].get("custom_reward_function") or {}
        suits = task is None or (function.get("path") == OUR_REWARDS and plugin_name(function["name"]) == task)
        files = settings["data"]["train_files"] if suits else None
        names = [files] if isinstance(files, str) else files or []
    return tuple(Path(located(name)).expanduser() for name in names)
