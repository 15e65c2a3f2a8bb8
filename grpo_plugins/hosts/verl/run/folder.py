"""What a run keeps beside verl's checkpoints: its metrics, resolved config, versions and method."""

import json
import os
import platform
import shutil
import time
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson
import verl
from omegaconf import DictConfig, OmegaConf

from grpo_plugins.core.method import Method
from grpo_plugins.core.packages import BUILT_IN
from grpo_plugins.core.registry import installed
from grpo_plugins.credentials import references
from grpo_plugins.dotted import flatten
from grpo_plugins.files import written_whole
from grpo_plugins.hosts.common.versions import TESTED
from grpo_plugins.hosts.verl.overlap import as_in_force
from grpo_plugins.hosts.verl.run.dashboards import place_dashboards
from grpo_plugins.hosts.verl.run.resuming import identity, origins

FORMAT_VERSION = 1
HOST_PACKAGES = {"verl", "torch", "transformers", "ray", "TransferQueue"}


class MetricsFile:
    """verl's file-logger format. Unlike verl's logger, it keeps the steps that a resumed run builds on."""

    def __init__(self, path: Path, resumed_step: int, its_metrics: dict[str, Any] | None = None) -> None:
        """Open the log.

        `its_metrics` are the resumed step's, from the checkpoint, and are logged if the run ended before it could log
        them.
        """
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        kept = [line for line in lines if resumed_step and line[-1:] == b"\n" and _step(line) <= resumed_step]
        if kept != lines:
            _replace(path, b"".join(kept))
        self.path = path
        if its_metrics and not any(_step(line) == resumed_step and b"actor/grad_norm" in line for line in kept):
            self.log(its_metrics, resumed_step)

    def log(self, data: dict[str, Any], step: int) -> None:
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        with self.path.open("ab") as file:
            file.write(orjson.dumps({"step": step, "data": data}, option=options))


def _step(line: bytes) -> int:
    return orjson.loads(line)["step"]


def _replace(path: Path, content: bytes) -> None:
    """Replace a file. What an earlier run wrote there is set aside, never lost."""
    if path.exists():
        if path.read_bytes() == content:
            return
        shutil.copyfile(path, path.with_suffix(f".superseded-{time.time_ns()}{path.suffix}"))
    with written_whole(path) as file:
        file.write(content)


def owners_of(names: Collection[str]) -> dict[str, str]:
    """The distribution and top-level module of this package, and of each that owns one of these plugins."""
    owners = {p.owner: p.function.__module__.partition(".")[0] for p in installed().all() if p.name in names}
    return owners | {BUILT_IN: "grpo_plugins"}


def describe_run(config: DictConfig, method: Method) -> None:
    folder = Path(config.run_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    packages = HOST_PACKAGES | owners_of({part.name for part in method.parts.all()}).keys()
    versions = {"python": platform.python_version()} | {name: version(name) for name in sorted(packages)}
    record = {"format_version": FORMAT_VERSION, "versions": versions, "method": identity(config, method)}
    record |= origins(config, method)
    if verl.__version__ not in TESTED["verl"]:
        record["untested_verl"] = verl.__version__
    _replace(folder / "run.json", json.dumps(record, indent=2).encode())
    shown = as_in_force(config, method)
    for key, reference in references(flatten(OmegaConf.to_container(shown, resolve=True)), os.environ).items():
        OmegaConf.update(shown, key, reference.replace("${", r"\${"))  # escaped, or it would be resolved again
    _replace(folder / "config.yaml", OmegaConf.to_yaml(shown, resolve=True).encode())


def metric_files(config: DictConfig) -> set[Path]:
    """Return the files to log to.

    This takes verl's own file logger out of the config, since that would empty its file on resuming.
    """
    place_dashboards(config)
    trainer, paths = config.trainer, []
    if config.run_dir:
        paths.append(Path(config.run_dir, "metrics.jsonl"))
    backends = [trainer.logger] if isinstance(trainer.logger, str) else list(trainer.logger)
    if "file" in backends:
        trainer.logger = [backend for backend in backends if backend != "file"]
        default = Path(
            os.getenv("VERL_FILE_LOGGER_ROOT", "."), trainer.project_name, f"{trainer.experiment_name}.jsonl"
        )
        paths.append(Path(os.getenv("VERL_FILE_LOGGER_PATH") or default))
    return {path.expanduser().resolve() for path in paths}
