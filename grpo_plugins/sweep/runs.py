"""One arm under one seed, and what its folder says about it."""

import contextlib
import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from grpo_plugins.core.metrics_log import read_records
from grpo_plugins.dotted import flatten
from grpo_plugins.errors import ConfigError, DataError
from grpo_plugins.files import written_whole
from grpo_plugins.provenance import LENGTH, TRAINING_DATA, differing, made_from, schedule_depends_on_length
from grpo_plugins.report.settings import read_stored
from grpo_plugins.sweep.arms import Arm

FORMAT_VERSION = 1
FINISHED = "finished"
"""An empty file that `train` leaves in the folder of a run that ended well."""


@dataclass(frozen=True)
class Run:
    arm: Arm
    seed: int
    sweep_folder: Path

    @property
    def name(self) -> str:
        return f"{self.arm.name}/seed-{self.seed}"

    @property
    def folder(self) -> Path:
        return self.sweep_folder / self.name

    @property
    def overrides(self) -> list[str]:
        return [*self.arm.overrides, f"seed={self.seed}"]

    def record(self) -> dict[str, Any]:
        """The settings that the run was last started with, and its job if a queue took it."""
        return read_stored(self.folder / "sweep.json")

    def note_start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / FINISHED).unlink(missing_ok=True)
        self.note_job(None)

    def note_job(self, job: str | None) -> None:
        record = {"format_version": FORMAT_VERSION, "settings": self.arm.settings(), "job": job}
        with written_whole(self.folder / "sweep.json") as file:
            file.write(json.dumps(record, indent=2).encode())

    def progress(self) -> str:
        log = self.folder / "metrics.jsonl"
        return _progress(log, log.stat().st_size if log.exists() else 0)

    def has_finished(self) -> bool:
        return (self.folder / FINISHED).exists()

    def changed_settings(self) -> list[str]:
        before, now = self.record().get("settings", {}), self.arm.settings()
        return sorted(key for key in {*before, *now} if before.get(key) != now.get(key))

    def is_done(self) -> bool:
        """Whether the run needs no more training.

        A finished run may be made longer. With any other change it would pass for a run that it is not.
        """
        if not self.has_finished():
            return False
        if not self.record():
            raise ConfigError(f"{self.folder} holds a run that no sweep started. Choose another --out.")
        changed, config = self.changed_settings(), read_stored(self.folder / "config.yaml")
        if others := [key for key in changed if key not in LENGTH]:
            self._refuse(f"other values of {', '.join(others)}")
        # The settings name the same files as before, so those are read again.
        if edited := differing(self._made_from(), made_from(config)):
            self._refuse(f"other content in the files of {', '.join(edited)}")
        return not [key for key in changed if self._is_lengthened(key, flatten(config))]

    def _is_lengthened(self, key: str, config: dict[str, Any]) -> bool:
        wanted = self.arm.settings().get(key, "")
        if wanted == str(config.get(key)):
            return False
        if not wanted.isdecimal() or int(wanted) < (config.get(key) or 0):
            self._refuse(f"{key}={config.get(key)}, which may only be raised")
        if schedule_depends_on_length(config):
            self._refuse(f"a learning rate that followed {key}, so it is not the start of a longer run")
        return True

    def _made_from(self) -> dict[str, Any]:
        """Return what the run recorded of its inputs. Before 0.4.0, only the checkpoints recorded a run's data."""
        if recorded := read_stored(self.folder / "run.json").get("made_from"):
            return recorded
        states = sorted(self.folder.glob("checkpoints/*/grpo_state.npz"), key=lambda path: path.stat().st_mtime_ns)
        data = json.loads(np.load(states[-1])["record"].item()).get("data") if states else None
        toy = "toy:" in str(made_from(read_stored(self.folder / "config.yaml"), [TRAINING_DATA]))
        return {TRAINING_DATA: data} if data and not toy else {}

    def _refuse(self, cause: str) -> None:
        raise ConfigError(f"{self.folder} was finished with {cause}. Choose another --out, or remove that folder.")


@lru_cache(maxsize=1024)
def _progress(log: Path, _size: int) -> str:
    """Return the step that a log has reached.

    The size is part of the cache's key, so a log is read again only once it has changed.
    """
    line = "no step yet"
    with contextlib.suppress(DataError):
        for step, data in read_records(log):
            if "grpo/last_step" in data:
                line = f"step {step}/{int(data['grpo/last_step'])}"
    return line
