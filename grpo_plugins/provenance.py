"""What a run or an evaluation was made from: its data, its reward and the form of its prompts.

Runs, checkpoints and evaluations store `made_from`. Resuming, `sweep` and `report` compare it.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grpo_plugins.credentials import is_secret
from grpo_plugins.toys.assets import toy_name

TRAINING_DATA, VALIDATION_DATA = "data.train_files", "data.val_files"
REWARD_FILE, REWARD_NAME = "reward.custom_reward_function.path", "reward.custom_reward_function.name"
# A star stands for each source's name.
SOURCE_FILES, SOURCE_WEIGHTS, SOURCE_CODE = "sources.*.files", "sources.*.weight", "sources.*.reward_file"
MIXTURE = (SOURCE_FILES, SOURCE_WEIGHTS)
REWARD = (
    "sources.*.reward",
    "sources.*.options",
    SOURCE_CODE,
    REWARD_FILE,
    REWARD_NAME,
    "reward.custom_reward_function.reward_kwargs",
    "reward.preset",
    "reward.reward_kwargs",
    "reward.reward_manager.name",
    "reward.reward_manager.module.path",
    "reward.reward_model.enable",
    "reward.reward_model.model_path",
)
PROMPTING = (
    "data.apply_chat_template_kwargs",
    "data.custom_cls.path",
    "actor_rollout_ref.model.custom_chat_template",
    "actor_rollout_ref.model.tokenizer_path",
    "actor_rollout_ref.rollout.agent.default_agent_loop",
    "actor_rollout_ref.rollout.multi_turn.enable",
    "actor_rollout_ref.rollout.multi_turn.max_assistant_turns",
    "actor_rollout_ref.rollout.multi_turn.tool_config_path",
)
TEMPLATE = "chat_template.jinja"
"""The chat template's file in the folder of the model that a run begins with. It is not a key of verl's."""
FILES = (
    TRAINING_DATA,
    VALIDATION_DATA,
    TEMPLATE,
    REWARD_FILE,
    SOURCE_CODE,
    "reward.reward_manager.module.path",
    "data.custom_cls.path",
)
"""The keys that name files. Each is recorded as a list, with the `content` of each file."""
LENGTH = ("trainer.total_training_steps", "trainer.total_epochs")
PACKAGE = "pkg://"
_PLUGINS = "pkg://grpo_plugins.rewards.scores"
# Their modules are known by name, so that an upgrade does not stop a run from resuming.
_UPGRADED = ("grpo_plugins", "verl")
_ACCESS = re.compile(r"(.*[._])?(endpoint|url|address|host|port|api_key(_env)?|password)s?", re.IGNORECASE)


def made_from(config: Mapping[Any, Any], keys: Sequence[str] = ()) -> dict[str, Any]:
    """Return the keys' values in a verl config, with files known by their content. The default is every key above."""
    record = {}
    for key in keys or (TRAINING_DATA, VALIDATION_DATA, TEMPLATE, *MIXTURE, *REWARD, *PROMPTING):
        if key.startswith("sources."):
            record[key] = _of_sources(config, key) or None
            continue
        value = _template_file(config) if key == TEMPLATE else _value(config, key)
        if key in FILES and value:
            value = [content(str(name)) for name in ([value] if isinstance(value, str) else value)]
        record[key] = _plain(value) or None
    if record.get(REWARD_FILE) == [_PLUGINS] and (code := plugin_content(str(record.get(REWARD_NAME)))):
        record[REWARD_FILE] = [code]
    return record


def _of_sources(config: Mapping[Any, Any], key: str) -> Any:
    if not config.get("sources"):
        return None
    from grpo_plugins.core.sources import sources_of  # it imports torch, which `report` does without

    sources = sorted(sources_of(config).items())
    if key == SOURCE_CODE:
        files = (
            content(each.function[0]) if each.function else plugin_content(str(each.reward)) for _, each in sources
        )
        return list(filter(None, files))
    values = {
        SOURCE_FILES: lambda source: len(source.training_files),  # the files themselves are in TRAINING_DATA
        SOURCE_WEIGHTS: lambda source: source.weight,
        "sources.*.reward": lambda source: source.function[1] if source.function else source.reward,
        "sources.*.options": lambda source: _plain(source.options),
    }
    return {name: values[key](source) for name, source in sources}


def differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values differ. A key that only one record has is from another release, and is skipped."""
    return [key for key in before if key in now and not _same(key, before[key], now[key])]


def content(name: str) -> str:
    """Return a digest of a file's bytes, so that the file may move.

    One that is not on this machine is known by its name.
    """
    if toy := toy_name(name):
        return toy
    path: Path | None = Path(name.removeprefix("file://")).expanduser()
    if name.startswith(PACKAGE):
        name = name.removeprefix(PACKAGE).replace("/", ".")
        if name.partition(".")[0] in _UPGRADED:
            return PACKAGE + name
        path = _module_file(name)
    if not path or not path.is_file():
        return name
    status = path.stat()
    return _digest(path.resolve(), status.st_mtime_ns, status.st_size)


def is_access(option: str) -> bool:
    """Whether an option says where a service is or how to get in.

    Such an option changes from job to job, and may be secret.
    """
    return is_secret(option) or bool(_ACCESS.fullmatch(option))


def schedule_depends_on_length(settings: Mapping[str, Any]) -> bool:
    """Whether a longer run has another learning rate at the same step, as with a decay or a warm-up ratio."""
    optimizer = "actor_rollout_ref.actor.optim"
    schedules = (settings.get(f"{optimizer}.{key}") for key in ("lr_scheduler_type", "warmup_style", "lr_decay_style"))
    decays = any(schedule not in (None, "constant") for schedule in schedules)
    return decays or bool(settings.get(f"{optimizer}.lr_warmup_steps_ratio"))


def plugin_content(name: str) -> str | None:
    """Return the content of the module that defines this reward plugin, or None if it is one of ours."""
    from grpo_plugins.core.packages import BUILT_IN
    from grpo_plugins.core.registry import installed  # it imports torch, which `report` does without

    theirs = (plugin for plugin in installed().all() if plugin.owner != BUILT_IN and plugin.kind == "reward")
    return next((content(PACKAGE + plugin.function.__module__) for plugin in theirs if plugin.name == name), None)


def _value(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config


def _template_file(config: Mapping[Any, Any]) -> str | None:
    model = _value(config, "actor_rollout_ref.model.path")
    return f"{model}/{TEMPLATE}" if model and not toy_name(str(model)) else None


def _same(key: str, before: Any, now: Any) -> bool:
    if key not in FILES or not before or not now or len(before) != len(now):
        return bool(before == now)
    # A login node may not see the files that the cluster's nodes read. The trainer looks again, on its own node.
    return all(old == new or _was_read(old) != _was_read(new) for old, new in zip(before, now, strict=True))


def _was_read(found: str) -> bool:
    return found.startswith(("sha256:", "toy:", PACKAGE))


@cache
def _digest(path: Path, _modified: int, _size: int) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def _module_file(module: str) -> Path | None:
    """Find the module's file without importing the packages above it, which would run the user's code."""
    top, *rest = module.split(".")
    spec = find_spec(top) if top else None
    for name in rest:
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin else None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items() if not is_access(str(name))}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(each) for each in value]
    return value
