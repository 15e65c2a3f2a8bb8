"""Agent loops, tools and tool formats that verl will not find. It looks for them only after Ray has started."""

import difflib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from verl.experimental.agent_loop.agent_loop import _agent_loop_registry
from verl.experimental.agent_loop.tool_parser import ToolParser
from verl.utils.import_utils import resolve_config_path

from grpo_plugins.errors import suggest
from grpo_plugins.hosts.verl.checks.data_files import Split
from grpo_plugins.hosts.verl.settings import ROLLOUT, get

_DEFAULT = f"{ROLLOUT}.agent.default_agent_loop"
_LIST = f"{ROLLOUT}.agent.agent_loop_config_path"
_TOOL_FILES = (f"{ROLLOUT}.multi_turn.tool_config_path", f"{ROLLOUT}.multi_turn.function_tool_path")
_FORMAT = f"{ROLLOUT}.multi_turn.format"
# Each names code of the user's that verl imports in its workers, where it may register more loops.
_MAY_REGISTER = (
    f"{ROLLOUT}.agent.agent_loop_manager_class",
    "ray_kwargs.ray_init.runtime_env.worker_process_setup_hook",
    "ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES",
)


def agent_loop_problems(config: DictConfig, splits: list[Split], must_be_here: bool) -> Iterator[str]:
    """Yield the names and files that verl will not find.

    Call it after loading the model's files, which imports `external_lib` and so registers its loops.
    """
    missing = [key for key in (_LIST, *_TOOL_FILES) if get(config, key) and not _exists(get(config, key))]
    if must_be_here:
        yield from (f"{key}: there is no file {get(config, key)}." for key in missing)
    if _LIST in missing:
        return
    known = set(_agent_loop_registry)
    if path := get(config, _LIST):
        try:
            loops: Any = OmegaConf.load(resolve_config_path(path))
            known |= {loop["name"] for loop in loops}
        except (TypeError, ValueError, yaml.YAMLError, OmegaConfBaseException):
            yield f"{_LIST}: {path} must be a YAML list of loops, such as `- {{name: mine, _target_: my.Loop}}`."
            return
    if any(get(config, key) for key in _MAY_REGISTER):
        return
    places = {get(config, _DEFAULT): _DEFAULT}
    for file in (file for split in splits for file in split.files if "agent_name" in file.schema.names):
        for number, row in enumerate(file.rows(["agent_name"])):
            if row["agent_name"] not in places:
                places[row["agent_name"]] = f"{file.path}, row {number}, agent_name"
    for name, place in places.items():
        if name not in known:
            yield f"{place}: there is no agent loop {name!r}. {suggest(str(name), known)} List your own in {_LIST}."
    # The modules of the user's tools and loops may register a format, so only a near miss is sure to be a mistake.
    name, formats = get(config, _FORMAT), ToolParser._registry
    if "tool_agent" in places and name not in formats and _is_misspelled(name, formats):
        yield f"{_FORMAT}: there is no tool format {name!r}. {suggest(name, formats)}"


def _is_misspelled(name: str, known: Iterable[str]) -> bool:
    return any(other not in name for other in difflib.get_close_matches(name.lower(), known, cutoff=0.8))


def _exists(path: str) -> bool:
    try:
        return os.path.isfile(resolve_config_path(path))
    except FileNotFoundError:
        return False
