"""What a run keeps beside verl's checkpoints: its metrics, resolved config, versions and method."""

import json
import platform
import shutil
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson
from omegaconf import DictConfig, OmegaConf

from grpo_plugins.hosts.verl.settings import MODEL, get
from grpo_plugins.method import Method
from grpo_plugins.registry import BUILT_IN, installed

FORMAT_VERSION = 1


class MetricsFile:
    """verl's file-logger format. Unlike verl's logger, it keeps the steps that a resumed run builds on."""

    def __init__(self, path: Path, resumed_step: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        kept = [line for line in lines if resumed_step and line[-1:] == b"\n" and _step(line) <= resumed_step]
        if kept != lines:
            shutil.copyfile(path, path.with_suffix(f".superseded-{time.time_ns()}.jsonl"))
            _replace(path, b"".join(kept))
        self.path = path

    def log(self, data: dict[str, Any], step: int) -> None:
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        with self.path.open("ab") as file:
            file.write(orjson.dumps({"step": step, "data": data}, option=options))


def _step(line: bytes) -> int:
    return orjson.loads(line)["step"]


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def _identity(config: DictConfig, method: Method) -> dict[str, Any]:
    """What must stay the same for a checkpoint to be continued."""
    facts = method.config.model_dump(exclude={"options", "skip_dead_work"})
    for part in method.parts.all():
        facts |= {f"options.{part.name}.{name}": value for name, value in part.options.items()}
    facts = {f"grpo.{key}": value for key, value in facts.items()} | {f"{MODEL}.path": get(config, f"{MODEL}.path")}
    return json.loads(json.dumps(facts, default=str))


def describe_run(config: DictConfig, method: Method) -> None:
    folder = Path(config.run_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    used = {part.name for part in method.parts.all()}
    packages = {BUILT_IN, "verl", "torch", "transformers", "ray", "TransferQueue"}
    packages |= {plugin.owner for plugin in installed().all() if plugin.name in used}
    versions = {"python": platform.python_version()} | {name: version(name) for name in sorted(packages)}
    record = {"format_version": FORMAT_VERSION, "versions": versions, "method": _identity(config, method)}
    _replace(folder / "run.json", json.dumps(record, indent=2).encode())
    _replace(folder / "config.yaml", OmegaConf.to_yaml(config, resolve=True).encode())


def resume_problems(config: DictConfig, method: Method) -> list[str]:
    """verl resumes from any checkpoint that it finds, whatever trained it."""
    if not get(config, "run_dir") or config.trainer.resume_mode == "resume_path":
        return []
    record = Path(config.run_dir).expanduser() / "run.json"
    if not (record.exists() and Path(config.trainer.default_local_dir, "latest_checkpointed_iteration.txt").exists()):
        return []
    if config.trainer.resume_mode == "disable":
        return [f"{config.run_dir} holds checkpoints that a fresh start would overwrite. Choose another folder."]
    before, now = json.loads(record.read_text())["method"], _identity(config, method)
    changes = [f"{key} was {before[key]}" for key in before if before[key] != now.get(key, before[key])]
    if not changes:
        return []
    return [
        f"{config.run_dir} holds a run of another method ({', '.join(changes)}). Choose another folder; to start "
        "from its weights, set actor_rollout_ref.model.path to its actor/huggingface folder."
    ]
