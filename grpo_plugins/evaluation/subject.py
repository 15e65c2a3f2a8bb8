"""The weights to evaluate, and the run that trained them."""

import copy
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo_plugins.core.exports import exported_model
from grpo_plugins.errors import ConfigError
from grpo_plugins.toys.assets import located

HUB_NAME = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)?")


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
        """The folders that `eval` must not change."""
        return [path for path in (self.run, self.shards, Path(self.model)) if path and path.is_dir()]

    def validation_files(self) -> tuple[Path, ...]:
        if not self.run_settings:
            raise ConfigError(f"Name the problems with --data: {self.weights} has no run folder to take them from.")
        files = self.run_settings["data"]["val_files"]
        return tuple(Path(located(file)).expanduser() for file in ([files] if isinstance(files, str) else files))

    def starting_model(self) -> "Subject | None":
        """Return the model that the run began with, under the run's settings, or None if its folder has gone."""
        name = model_of(self.run_settings or {})
        there = Path(name).is_dir() or HUB_NAME.fullmatch(name)
        return Subject(name, run_settings=self.run_settings) if there else None

    def as_shards(self) -> "Subject":
        """Return the same weights in the engine's own format, if they are kept so. A running engine can load those."""
        if self.shards or not self.checkpoint or not (start := self.starting_model()):
            return self
        shards = self.checkpoint / "actor"
        kept = any(any(shards.glob(pattern)) for pattern in ("model_world_size_*", "model/*"))  # FSDP, Megatron
        return replace(self, model=start.model, shards=shards) if kept else self

    def as_export(self) -> "Subject":
        """Return the Hugging Face copy of the weights, if there is one. Any machine can load that."""
        if not self.checkpoint or not self.run_settings or not (export := exported_model(self.checkpoint)):
            return self
        settings = copy.deepcopy(self.run_settings)
        model = settings["actor_rollout_ref"]["model"]
        # Any adapter is merged into the copy, and must not be added again.
        model |= {"lora_rank": 0, "lora_adapter_path": None}
        return replace(self, model=str(export), shards=None, run_settings=settings)


def model_of(settings: dict[str, Any]) -> str:
    name = located(settings["actor_rollout_ref"]["model"]["path"])
    return str(path.resolve()) if (path := Path(name).expanduser()).is_dir() else name
