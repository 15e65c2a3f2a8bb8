"""Finds recipe files, and has Hydra compose them. No host need be installed."""

import re
import sys
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import GroupDefault
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from grpo_plugins.core.packages import BUILT_IN, clash, package_folders, plugin_packages
from grpo_plugins.core.recipe_keys import Tree, key_problems
from grpo_plugins.core.recipe_yaml import read_yaml
from grpo_plugins.core.references import check_references
from grpo_plugins.errors import ConfigError, PluginError, raise_all, suggest

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
ROOT = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
GROUPS = ("recipe", "papers", "task", "machine")
OWN_RECIPE = "own_recipe"
"""Hydra finds files only by group, so a user's file is copied into this one."""
HEADER = "# @package _global_"
VERL_SECTIONS = (
    *("actor_rollout_ref", "algorithm", "critic", "custom_reward_function", "data", "distillation", "global_profiler"),
    *("ray_kwargs", "reward", "reward_model", "sandbox_fusion", "skip", "trainer", "transfer_queue"),
)


def folders() -> list[Path]:
    """Where Hydra looks for recipes, tasks and machines: here first, then in each plugin package's `recipes`."""
    return list(_owners(tuple(sys.path)))


@cache
def _owners(_search_path: tuple[str, ...]) -> dict[Path, str]:
    # Listing the entry points reads every distribution's metadata, so it is done once per import path.
    owners = {ROOT: BUILT_IN}
    for owner, entry in plugin_packages():
        for folder in (package / "recipes" for package in package_folders(entry)):
            if any((folder / group).is_dir() for group in GROUPS):
                owners.setdefault(folder, owner)
    return owners


def members(group: str) -> list[str]:
    """The names in a Hydra group. Files that start with an underscore are shared parts."""
    return sorted({path.stem for folder in folders() for path in (folder / group).glob("[!_.]*.yaml")})


def recipe_names() -> list[str]:
    return [*members("recipe"), *(f"papers/{name}" for name in members("papers"))]


def definitions(group: str, name: str) -> list[tuple[str, Path]]:
    """Every owner of that name, with its file."""
    paths = [(owner, folder / group / f"{name}.yaml") for folder, owner in _owners(tuple(sys.path)).items()]
    return [(owner, path) for owner, path in paths if path.is_file()]


def group_and_name(recipe: str) -> tuple[str, str]:
    group, _, name = recipe.rpartition("/")
    return group or "recipe", name


def find_recipe(recipe: str | Path) -> Path:
    """The file of an installed recipe, or the user's own."""
    name = str(recipe)
    if name in recipe_names():
        return definitions(*group_and_name(name))[0][1]
    if Path(name).is_file():
        return Path(name)
    if Path(name).suffix.lower() in (".yaml", ".yml"):
        raise ConfigError(f"There is no recipe file {name}.")
    raise ConfigError(f"Unknown recipe {name!r}. {suggest(name, recipe_names())}")


def load_recipe(recipe: str | Path) -> DictConfig:
    """A named recipe or a file, over all that it extends. `hydra.runtime.choices` has the groups that it chose in."""
    path = find_recipe(recipe)
    if str(recipe) in recipe_names():
        return load_named(*group_and_name(str(recipe)))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, OWN_RECIPE).mkdir()
        Path(folder, OWN_RECIPE, "file.yaml").write_text(as_group_member(path), encoding="utf-8")
        return _compose(f"+{OWN_RECIPE}=file", path, [*folders(), Path(folder)])


def load_named(group: str, name: str) -> DictConfig:
    path = definitions(group, name)[0][1]
    config = _compose(f"+{group}='{name}'", path, folders())
    if group in ("recipe", "papers") and "run_dir" not in config:
        raise PluginError(f"{path} must extend a built-in recipe, as in `defaults: [grpo, _self_]`.")
    return config


def check_choices(choices: Mapping[str, Any]) -> None:
    """Check the files that verl's own Hydra chose, by group."""
    for group in GROUPS:
        if definitions(group, name := str(choices.get(group))):
            load_named(group, name)


def as_group_member(path: Path) -> str:
    """A user's file as Hydra needs it: with the package line, a recipe to extend, and its own values last."""
    content = read_yaml(path)
    parents = [{group if " " in group else f"/{group}": name} for group, name in _parents(path, content)]
    if not any("/recipe" in parent or "/papers" in parent for parent in parents):
        if "grpo" not in content:
            _refuse_unread_keys(path, content)
            raise ConfigError(f"{path} has no `grpo:` block, and no recipe in its `defaults` list.")
        parents.append({"/recipe": "_base"})
    content.defaults = [*parents, "_self_"]
    return f"{HEADER}\n{OmegaConf.to_yaml(content)}"


def _parents(path: Path, content: DictConfig, own_group: str = "recipe") -> list[tuple[str, str]]:
    """The group and the name of each file in the `defaults` list."""
    parents = []
    for entry in content.get("defaults") or []:
        group, name = entry.rpartition("/")[::2] if isinstance(entry, str) else next(iter(entry.items()))
        if name != "_self_":
            parents.append((str(group).lstrip("/") or own_group, name))
    recipes = [name for group, name in parents if group in ("recipe", "papers") and name in ("_base", *members(group))]
    if len(recipes) > 1:
        raise ConfigError(
            f"{path} extends {' and '.join(recipes)}, but each recipe is a whole method, so the last would undo the "
            "others. Extend one, and write the parts that you want of the rest under `grpo:`."
        )
    return parents


def _compose(choice: str, path: Path, search: list[Path]) -> DictConfig:
    # `hydra.compose` needs Hydra's global state, which is taken if the caller is a Hydra application itself.
    search_path = create_config_search_path(None)
    for folder in reversed(search):
        search_path.append("grpo-plugins", f"file://{folder}", anchor=SearchPathQuery(provider="hydra"))
    loader = ConfigLoaderImpl(search_path)
    loader.repository = _CheckedFiles(search_path)
    try:
        config = loader.load_configuration(None, [choice, "hydra.job.name=recipe"], RunMode.RUN)
    except MissingConfigException as error:
        group, name = group_and_name(str(error.missing_cfg_file))
        raise ConfigError(f"{path}: there is no {group} {name!r}. {suggest(name, members(group))}") from None
    except RecursionError:
        raise PluginError(f"{path} extends itself, or a file that does, through its `defaults` list.") from None
    except (HydraException, TypeError, ValueError) as error:
        raise ConfigError(f"{path} does not fit the files that it extends: {error.__cause__ or error}") from None
    check_references(config)
    _refuse_unread_keys(path, config)
    return config


def _refuse_unread_keys(path: Path, config: DictConfig) -> None:
    """Refuse a file's keys that nothing reads.

    What is inside verl's sections is checked where verl is installed, and the plugins' options by the method.
    """
    recipe: Any = OmegaConf.to_container(config)
    anchors = re.findall(r"^([^\s:]+):\s+&", path.read_text(encoding="utf-8-sig", errors="replace"), re.MULTILINE)

    def is_read(key: str) -> bool:
        return key in anchors or key.startswith("grpo.options.")

    raise_all([f"{path}: {problem}" for problem in key_problems(recipe, _top_level(tuple(folders())), is_read)])


@cache
def _top_level(search: tuple[Path, ...]) -> Tree:
    base: Any = OmegaConf.to_container(read_yaml(ROOT / "recipe/_base.yaml"))
    machines = [file.read_text("utf-8", "replace") for folder in search for file in folder.glob("machine/*.yaml")]
    sizing = dict.fromkeys(re.findall(r"\bsizing\.(\w+)", "".join(machines)))
    others = {"sizing": sizing, "defaults": None, "hydra": None, "model_engine": None, "new_keys": None}
    return base | {section: {} for section in VERL_SECTIONS} | others


class _CheckedFiles(ConfigRepository):
    """Hands Hydra each file that it asks for, unless Hydra would silently misread it."""

    def load_config(self, config_path: str) -> ConfigResult | None:
        group, name = group_and_name(config_path)
        # Hydra looks in ROOT first, so another package's `_base` does not concern a built-in file.
        if not (name.startswith("_") and (ROOT / f"{config_path}.yaml").is_file()):
            _refuse_clash(group, name)
        for owner, path in definitions(group, name)[:1]:
            if owner != BUILT_IN:
                _check_package_file(owner, path)
        if loaded := super().load_config(config_path):
            loaded.defaults_list = [entry for entry in loaded.defaults_list or [] if not self._is_hosts(entry)]
        return loaded

    def _is_hosts(self, entry: object) -> bool:
        """Whether a `defaults` entry chooses in one of verl's groups, as `override /model_engine: megatron` does."""
        if not isinstance(entry, GroupDefault) or not (entry.override or entry.package):
            return False
        return not self.group_exists(str(entry.group).lstrip("/"))


def _refuse_clash(group: str, name: str) -> None:
    """Refuse a name that several packages define.

    Of two files with one name, Hydra takes the first and says nothing.
    """
    if len(owners := [owner for owner, _ in definitions(group, name)]) > 1:
        raise PluginError(clash("recipe" if group == "papers" else group, name, owners))


def _check_package_file(owner: str, path: Path) -> None:
    content = read_yaml(path)
    if not path.read_bytes().lstrip().startswith(HEADER.encode()):
        raise PluginError(f"{owner}: the first line of {path} must be `{HEADER}`, with no byte order mark.")
    if "_self_" in [entry for entry in content.get("defaults") or [] if "override " not in str(entry)][:-1]:
        raise PluginError(f"{owner}: `_self_` must come last in the `defaults` list of {path}.")
    for group, name in _parents(path, content, own_group=path.parent.name):
        _refuse_clash(group, name)


def summary(path: Path) -> str:
    """An installed file's description: the comment under its package line."""
    line = "".join(path.read_text(encoding="utf-8", errors="replace").splitlines()[1:2])
    return line.lstrip("# ") if line.startswith("#") else ""
