"""What a checkpoint holds beside verl's files: what trained it, the rollouts spent and what the plugins remember."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig

from grpo_plugins.core.method import Method
from grpo_plugins.errors import DataError
from grpo_plugins.files import written_whole
from grpo_plugins.hosts.common.prompt_history import PromptHistory
from grpo_plugins.hosts.common.selection import WIDTH

FORMAT_VERSION = 1
STATE_FILE = "grpo_state.npz"
TRACKER = "latest_checkpointed_iteration.txt"


class RunState:
    """Our part of a checkpoint.

    It changes only when a batch or a step has finished, so it holds nothing of one that failed.
    """

    def __init__(self, method: Method, checkpoint: Path | None = None) -> None:
        """Start empty, or from a checkpoint. A history or a state passes only to the plugin that wrote it."""
        record = read_record(checkpoint) if checkpoint else {}
        self._method, self.rollouts = method, record.get("rollouts", 0)
        self.metrics: dict[str, Any] = record.get("metrics", {})
        """The last step's metrics, in case the run ends between saving and logging them."""
        self.batches: int = record.get("batches", 0)
        """How many batches of the next step have been trained on.

        Only `separate_async` can stop between two of them.
        """
        self._plugins = record.get("plugins", {})
        method.state = dict(self._plugins)

        def history(width: int, saved: bool, *arrays: str) -> PromptHistory:
            return PromptHistory(width, *(_read(checkpoint / STATE_FILE, *arrays) if checkpoint and saved else ()))

        self.history: PromptHistory | None = None
        """The allocator's history of each prompt."""
        self.visits: PromptHistory | None = None
        """How each prompt has gone, for the samplers that choose."""
        if (sampler := method.allocator) and sampler.traits.history:
            saved = record.get("history") == [sampler.name, sampler.traits.history]
            self.history = history(sampler.traits.history, saved, "keys", "values")
        if method.declares("chooses"):
            self.visits = history(WIDTH, "visits" in record, "visit_keys", "visits")

    def finish_batch(self) -> None:
        self.batches += 1
        self._plugins = {name: state for name, state in dict(self._method.state).items() if state}

    def finish_step(self, rollouts: int) -> None:
        self.rollouts, self.batches = self.rollouts + rollouts, 0
        for history in filter(None, (self.history, self.visits)):
            history.finish_step()

    def save(self, checkpoint: Path, description: dict[str, Any]) -> None:
        record = description | {"format_version": FORMAT_VERSION, "rollouts": self.rollouts}
        record |= {"plugins": self._plugins, "metrics": self.metrics, "batches": self.batches}
        arrays: dict[str, Any] = {}
        if self.history and (sampler := self._method.allocator):
            record["history"] = [sampler.name, sampler.traits.history]
            arrays["keys"], arrays["values"] = self.history.entries()
        if self.visits:
            record["visits"] = WIDTH
            arrays["visit_keys"], arrays["visits"] = self.visits.entries()
        checkpoint.mkdir(parents=True, exist_ok=True)
        with written_whole(checkpoint / STATE_FILE) as file:
            np.savez(file, record=json.dumps(record, default=float), **arrays)


def read_record(checkpoint: Path) -> dict[str, Any]:
    """Return a checkpoint's record, which is empty if it has verl's files alone."""
    path = checkpoint / STATE_FILE
    if not path.exists():
        return {}
    record = json.loads(_read(path, "record")[0].item())
    if record["format_version"] > FORMAT_VERSION:
        raise DataError(f"{path} has format version {record['format_version']}. Upgrade grpo-plugins to read it.")
    return record


def _read(path: Path, *names: str) -> list[np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return [arrays[name] for name in names]
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise DataError(f"Cannot read {path}: {error}") from None


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("global_step_")[2])


def tracked_step(root: str | Path) -> str:
    tracker = Path(root, TRACKER)
    return tracker.read_text().strip() if tracker.exists() else ""


def latest_checkpoint(config: DictConfig) -> Path | None:
    """The last whole checkpoint in the run's own folder."""
    return latest_checkpoint_in(Path(config.trainer.default_local_dir))


def latest_checkpoint_in(root: Path) -> Path | None:
    if step := tracked_step(root):
        return root / f"global_step_{step}"
    # A kill can leave the tracker empty or missing.
    whole = [folder for folder in root.glob("global_step_*") if _is_whole(folder)]
    return max(whole, key=lambda folder: (folder / "data.pt").stat().st_mtime_ns, default=None)


def _is_whole(checkpoint: Path) -> bool:
    """Whether a checkpoint's save was completed.

    verl ends a save with the place in the data, which is a zip archive, and then any prompts in flight.

    TransferQueue writes those to a temporary folder, and renames it.
    """
    place = checkpoint / "data.pt"
    if not place.is_file() or not zipfile.is_zipfile(place) or (checkpoint / "transfer_queue.tmp").exists():
        return False
    trainer = read_record(checkpoint).get("method", {}).get("grpo.trainer", "sync")
    return trainer == "sync" or (checkpoint / "transfer_queue").exists()


def resumed_checkpoint(config: DictConfig) -> Path | None:
    trainer = config.trainer
    if trainer.resume_mode == "resume_path":
        return Path(trainer.resume_from_path) if trainer.resume_from_path else None
    return latest_checkpoint(config) if trainer.resume_mode == "auto" else None
