"""Builds a toy task's files on first use, in the user's cache folder."""

import hashlib
import json
import os
import re
import tempfile
from importlib import import_module
from pathlib import Path

from grpo_plugins.errors import ConfigError, suggest
from grpo_plugins.toys.task import Problem

MODULES = {
    "toy_math": "arithmetic",
    "toy_constraints": "instructions",
    "toy_sorting": "sorting",
    "toy_agent": "walking",
}
_CACHED = re.compile(r"(?:.*/)?grpo-plugins/(toy_\w+)-[0-9a-f]{12}/(model|train\.parquet|val\.parquet|tools\.yaml)")


def toy_asset(task: str, asset: str) -> Path:
    """The path of `train.parquet`, `val.parquet`, `tools.yaml` or `model`."""
    if task not in MODULES:
        raise ConfigError(f"Unknown toy task {task!r}. {suggest(task, MODULES)}")
    path = _folder(task) / asset
    if path.exists():
        return path
    toy = import_module(f"{__package__}.{MODULES[task]}").build()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, asset)
        if asset == "model":
            from grpo_plugins.toys.warm_start import build_model

            build_model(toy, built)
        elif asset == "tools.yaml":
            built.write_text(json.dumps({"tools": toy.tools}))
        else:
            _write_parquet(task, toy.train if asset == "train.parquet" else toy.held_out, built)
        if not path.exists():  # another run may have been quicker
            built.replace(path)
    return path


def toy_name(path: str) -> str | None:
    """Return `toy:TASK/ASSET` for a path in any release's cache, and None for any other path.

    Runs know a toy by this name, since its folder moves with each edit to the code. So a released toy must keep its
    problems, its vocabulary and its model's shape. One that changes those needs a new name.
    """
    match = _CACHED.fullmatch(path)
    return f"toy:{match[1]}/{match[2]}" if match else None


def located(path: str) -> str:
    """Return where a path that a run stored is today. Only a toy's files move, and they are built again if need be."""
    match = _CACHED.fullmatch(path)
    return str(toy_asset(match[1], match[2])) if match and match[1] in MODULES else path


def _folder(task: str) -> Path:
    """The folder is named after the code that builds it, so that a changed task never meets an old model."""
    home = Path(os.getenv("GRPO_PLUGINS_HOME") or Path.home())
    sources = [Path(__file__).with_name(f"{name}.py").read_bytes() for name in (MODULES[task], "warm_start")]
    digest = hashlib.sha256(b"".join(sources)).hexdigest()[:12]
    return Path(os.getenv("XDG_CACHE_HOME") or home / ".cache", "grpo-plugins", f"{task}-{digest}")


def _write_parquet(task: str, problems: list[Problem], path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    rows = []
    for index, problem in enumerate(problems):
        prompt, *rephrasings = ([{"role": "user", "content": wording}] for wording in problem.wordings)
        rows.append(
            {
                "data_source": task,
                "prompt": prompt,
                "rephrasings": rephrasings,
                "reward_model": {"style": "rule", "ground_truth": problem.ground_truth},
                "extra_info": {"index": index},
            }
        )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
