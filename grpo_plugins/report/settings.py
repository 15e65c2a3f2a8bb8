"""The settings that make a run folder one experiment and not another."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from grpo_plugins.dotted import flatten
from grpo_plugins.errors import DataError
from grpo_plugins.provenance import FILES, LENGTH, is_access, schedule_depends_on_length
from grpo_plugins.toys.assets import toy_name

# Seeds, output paths and logging.
INCIDENTAL = re.compile(
    r"""
    (.*[._])?seed | run_dir | resume_other_method | store_samples | global_profiler\..* | .*\.profiler\..*
    | .*\.checkpoint\.(save_contents|async_save)
    | .*\.(trace|prometheus)\..* | .*\.disable_log_stats
    | ray_kwargs\.(timeline_json_file|ray_init\.(address|_temp_dir|runtime_env\.py_executable))
    | trainer\.(
        project_name | experiment_name | logger | log_val_generations | test_freq | val_before_train
        | (rollout|validation)_data_dir | default_(local|hdfs)_dir | save_freq | resume_mode | resume_from_path
        | max_(actor|critic)_ckpt_to_keep | del_local_ckpt_after_load
    )
    """,
    re.VERBOSE,
)
VERL = "verl"
"""The key of verl's version."""


@dataclass(frozen=True)
class Settings:
    values: dict[str, str]
    """The settings as text, by dotted key. Seeds of one recipe agree on all of them."""
    recipe: str | None
    choices: dict[str, str]
    """The task and the machine."""
    overridden: tuple[str, ...]
    """The keys that the command line set."""
    seed: str | None
    contents: dict[str, str] = field(default_factory=dict)
    """What the files held when the run started, by the key that names them."""


def read_settings(folder: Path) -> Settings | None:
    if not (config := _read(folder / "config.yaml")):
        return None
    # run.json has the options of the plugins in use, with their defaults. The config also lists unused plugins.
    record = _read(folder / "run.json")
    if in_use := {key.removeprefix("method."): value for key, value in record.items() if key.startswith("method.")}:
        config = {key: value for key, value in config.items() if not key.startswith("grpo.options.")}
        config |= {key: value for key, value in in_use.items() if key.startswith("grpo.options.")}
    ignored = () if schedule_depends_on_length(config) else LENGTH
    values = {
        key: toy_name(str(value)) or as_text(value)
        for key, value in config.items()
        if value is not None and key not in ignored and not INCIDENTAL.fullmatch(key) and not is_access(key)
    }
    if start := _foreign_checkpoint(config):
        values["trainer.resume_from_path"] = start
    if record.get("versions.verl"):
        values[VERL] = record["versions.verl"]
    values |= {key: as_text(value) for key, value in record.items() if key.startswith("changed_after.")}
    contents = {key: as_text(found) for key in FILES if (found := record.get(f"made_from.{key}"))}

    hydra = _read(folder / "hydra/.hydra/hydra.yaml")
    groups = ("own_recipe", "papers", "recipe", "task", "machine")
    chosen = {group: str(name) for group in groups if (name := hydra.get(f"hydra.runtime.choices.{group}"))}
    overrides = [str(line).lstrip("+~").partition("=")[0] for line in hydra.get("hydra.overrides.task") or ()]
    overridden = tuple(key for key in values if any(f"{key}.".startswith(f"{start}.") for start in overrides))
    choices: dict[str, str] = {key: chosen[key] for key in ("task", "machine") if key in chosen}
    seed = None if config.get("seed") is None else str(config["seed"])
    return Settings(values, _recipe(chosen), choices, overridden, seed, contents)


def by_content(every: Sequence[Settings]) -> list[Settings]:
    """Give files with the same content one name, and files that share only a name different ones."""
    names: dict[tuple[str, str], str] = {}
    for settings in every:
        for key, content in settings.contents.items():
            names.setdefault((key, content), settings.values.get(key, content))
    uses = Counter((key, name) for (key, _), name in names.items())
    for (key, content), name in names.items():
        if uses[key, name] > 1:
            names[key, content] = f"{name} #{short_digest(content)}"
    return [
        replace(each, values=each.values | {key: names[key, content] for key, content in each.contents.items()})
        for each in every
    ]


def short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:6]


def _recipe(chosen: dict[str, str]) -> str | None:
    if "own_recipe" in chosen:
        return re.sub(r"_[0-9a-f]{8}$", "", chosen["own_recipe"])  # `train` adds a hash to the file's name
    return f"papers/{chosen['papers']}" if "papers" in chosen else chosen.get("recipe")


def _foreign_checkpoint(config: dict[str, Any]) -> str | None:
    """Return the other run's checkpoint that this run started from, if any.

    That counts as another model, while resuming from its own checkpoint changes nothing.
    """
    start = config.get("trainer.resume_from_path")
    if config.get("trainer.resume_mode") != "resume_path" or not start:
        return None
    return None if Path(str(start)).is_relative_to(str(config.get("trainer.default_local_dir"))) else str(start)


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _read(path: Path) -> dict[str, Any]:
    return flatten(read_stored(path))


def read_stored(path: Path) -> dict[str, Any]:
    """Return a YAML or JSON file's content, or nothing if there is no such file."""
    try:
        if not path.exists():
            return {}
        # Not OmegaConf, which is slow on a config as large as verl's.
        text = path.read_bytes()
        content = json.loads(text) if path.suffix == ".json" else yaml.load(text, yaml.CSafeLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise DataError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise DataError(f"{path} does not hold settings.")
    return content
