"""Finds the weights to evaluate in a model's, checkpoint's, run's or sweep's folder. It only ever reads."""

import re
from itertools import chain, count
from pathlib import Path
from typing import Any

import yaml

from grpo_plugins.core.exports import exported_model
from grpo_plugins.errors import ConfigError, DataError
from grpo_plugins.evaluation.subject import HUB_NAME, Subject, model_of
from grpo_plugins.hosts.verl.run.state import latest_checkpoint_in
from grpo_plugins.sweep.runs import FINISHED

BASE = "base"
_STEP = re.compile(r"global_step_(\d+)")


def find_subjects(name: str) -> tuple[dict[str, Subject], list[str]]:
    """Return what to evaluate, by the folder for its results under --out, and notes.

    A folder of runs, such as a sweep's, gives each model that they began with and then each run.
    """
    folder = Path(name).expanduser().resolve()
    runs = [path.parent for depth in ("*", "*/*") for path in sorted(folder.glob(f"{depth}/run.json"))]
    if not runs or _is_run(folder):
        return {"": find_subject(name)}, []
    # Its last checkpoint would pass for the arm's result.
    unfinished = [run for run in runs if (run / "sweep.json").exists() and not (run / FINISHED).exists()]
    trained = {str(run.relative_to(folder)): find_subject(str(run)) for run in runs if run not in unfinished}
    if not trained:
        raise ConfigError(f"No run in {name} has finished. To evaluate one as it is, name its folder.")
    notes = [f"Left out {run}, which has not finished." for run in unfinished]
    starts: dict[str, Subject] = {}
    for label, subject in trained.items():
        if start := subject.starting_model():
            starts.setdefault(start.model, start)
        else:
            notes.append(f"Left out the model that {label} began with, whose folder has gone.")
    taken = {Path(label).parts[0] for label in trained}
    labels = (label for label in chain([BASE], (f"{BASE}-{number}" for number in count(2))) if label not in taken)
    return dict(zip(labels, starts.values(), strict=False)) | trained, notes


def find_subject(name: str) -> Subject:
    path = Path(name).expanduser().resolve()
    if not path.is_dir():
        # A mistyped folder such as runs/mine looks like a Hub name, but its parent exists.
        if path.exists() or not HUB_NAME.fullmatch(name) or ("/" in name and path.parent.is_dir()):
            raise ConfigError(f"{name} is not a folder with a model, a checkpoint or a run.")
        return Subject(name)
    if _is_run(path):
        return _from_checkpoint(_last_checkpoint(path), path)
    checkpoint = next((folder for folder in (path, *path.parents[:3]) if _STEP.fullmatch(folder.name)), None)
    if checkpoint and (path == checkpoint or path.is_relative_to(checkpoint / "actor")):
        return _from_checkpoint(checkpoint, next(filter(_is_run, checkpoint.parents[:2]), None))
    if (path / "config.json").is_file():
        return Subject(str(path))
    if latest := _latest_in(path):
        return find_subject(str(latest))
    raise ConfigError(f"{name} holds no model (config.json), checkpoint (global_step_N), run (run.json) or sweep.")


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


def _settings_of(run: Path) -> dict[str, Any]:
    path = run / "config.yaml"
    try:
        settings = yaml.safe_load(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise DataError(f"Cannot read the run's settings in {path}: {error}") from None
    if not isinstance(settings, dict) or not {"actor_rollout_ref", "data", "reward", "trainer"} <= set(settings):
        raise DataError(f"{path} does not hold the settings of a verl run.")
    return settings


def _latest_in(folder: Path) -> Path | None:
    latest = latest_checkpoint_in(folder)
    return latest if latest and latest.is_dir() else None


def _last_checkpoint(run: Path) -> Path:
    folder = Path(_settings_of(run)["trainer"]["default_local_dir"]).expanduser()
    # A run that was moved or copied has its checkpoints with it, whatever its settings say.
    if latest := _latest_in(run / "checkpoints") or _latest_in(run / folder) or _latest_in(folder):
        return latest.resolve()
    raise ConfigError(f"The run {run} has saved no checkpoint, there or in {folder}. trainer.save_freq says when.")


def _from_checkpoint(checkpoint: Path, run: Path | None) -> Subject:
    step = int(checkpoint.name.rpartition("_")[2])
    settings = _settings_of(run) if run else None
    model = settings["actor_rollout_ref"]["model"] if settings else {}
    # A LoRA run's copy is merged in bfloat16, which rounds the adapter's change. The engine's own checkpoint is exact.
    lora = model.get("lora_rank") or model.get("lora", {}).get("rank")
    if not lora and (export := exported_model(checkpoint)):
        return Subject(str(export), None, step, run, settings, checkpoint)
    if not (checkpoint / "actor").is_dir():
        raise ConfigError(f"{checkpoint} has no weights left. trainer.max_actor_ckpt_to_keep deletes the older ones.")
    if not settings:
        raise ConfigError(
            f"{checkpoint} is in the training engine's own format, and no run folder says how to load it. "
            "Convert it with `python -m verl.model_merger merge`, and evaluate the result."
        )
    return Subject(model_of(settings), checkpoint / "actor", step, run, settings, checkpoint)
