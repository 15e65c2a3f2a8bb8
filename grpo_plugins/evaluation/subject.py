"""Finds the weights to evaluate, and the run that trained them. It only ever reads."""

import re
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import yaml

from grpo_plugins.core.exports import exported_model
from grpo_plugins.errors import ConfigError, DataError
from grpo_plugins.sweep.runs import FINISHED
from grpo_plugins.toys.assets import located

BASE = "base"
_STEP = re.compile(r"global_step_(\d+)")
_HUB_NAME = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)?")


@dataclass(frozen=True)
class Subject:
    model: str
    """What transformers loads: a name or a folder."""
    shards: Path | None = None
    """A checkpoint in the training engine's own format, to be loaded over `model`."""
    step: int | None = None
    run: Path | None = None
    run_settings: dict[str, Any] | None = None
    checkpoint: Path | None = None

    @property
    def weights(self) -> str:
        return str(self.shards or self.model)

    @property
    def folders(self) -> list[Path]:
        """Those that must stay as they are."""
        return [path for path in (self.run, self.shards, Path(self.model)) if path and path.is_dir()]

    def validation_files(self) -> tuple[Path, ...]:
        if not self.run_settings:
            raise ConfigError(f"Name the problems with --data: {self.weights} has no run folder to take them from.")
        files = self.run_settings["data"]["val_files"]
        return tuple(Path(located(file)).expanduser() for file in ([files] if isinstance(files, str) else files))

    def starting_model(self) -> "Subject | None":
        """Return the model that the run began with, under the run's settings, or None if its folder has gone."""
        name = _model_of(self.run_settings or {})
        there = Path(name).is_dir() or _HUB_NAME.fullmatch(name)
        return Subject(name, run_settings=self.run_settings) if there else None

    def as_shards(self) -> "Subject":
        """Return the same weights in the engine's own format, if they are kept so. A running engine can load those."""
        if self.shards or not self.checkpoint or not (start := self.starting_model()):
            return self
        shards = self.checkpoint / "actor"
        kept = any(any(shards.glob(pattern)) for pattern in ("model_world_size_*", "model/*"))  # FSDP, Megatron
        return replace(self, model=start.model, shards=shards) if kept else self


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
        if path.exists() or not _HUB_NAME.fullmatch(name) or ("/" in name and path.parent.is_dir()):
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


def _model_of(settings: dict[str, Any]) -> str:
    name = located(settings["actor_rollout_ref"]["model"]["path"])
    return str(path.resolve()) if (path := Path(name).expanduser()).is_dir() else name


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
    from grpo_plugins.hosts.verl.run.state import latest_checkpoint_in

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
    # Under LoRA, only the engine's own checkpoint is sure to hold both the base model and the adapter.
    lora = model.get("lora_rank") or model.get("lora", {}).get("rank") or (checkpoint / "actor/lora_adapter").is_dir()
    if not lora and (export := exported_model(checkpoint)):
        return Subject(str(export), None, step, run, settings, checkpoint)
    if not (checkpoint / "actor").is_dir():
        raise ConfigError(f"{checkpoint} has no weights left. trainer.max_actor_ckpt_to_keep deletes the older ones.")
    if not settings:
        raise ConfigError(
            f"{checkpoint} is in the training engine's own format, and no run folder says how to load it. "
            "Convert it with `python -m verl.model_merger merge`, and evaluate the result."
        )
    return Subject(_model_of(settings), checkpoint / "actor", step, run, settings, checkpoint)
