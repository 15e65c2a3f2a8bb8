"""Writes a plugin package from the templates beside this file."""

import ast
import keyword
import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

from grpo_plugins.core import recipe_files
from grpo_plugins.core.packages import BUILT_IN, plugin_packages
from grpo_plugins.core.registry import HOOKS, installed
from grpo_plugins.errors import ConfigError, GrpoError, suggest

TEMPLATES = Path(__file__).parent / "templates"
MANUAL_PAGES = {
    "estimator": "estimators",
    "shaper": "estimators",
    "loss": "losses",
    "correction": "losses",
    "sampler": "samplers",
    "reward": "rewards",
}
MAX_NAME = 40
# YAML or Hydra's command line would read these as something other than text.
NOT_TEXT = {"null", "true", "false", "yes", "no", "on", "off", "inf", "nan"}
# A copy, since importing verl takes seconds and it may be installed only on the cluster. A test compares the two.
VERL_NAMES = {
    "estimator": {
        *("gae", "gdpo", "gpg", "grpo", "grpo_passk", "grpo_vectorized", "opo", "optimal_token_baseline", "remax"),
        *("reinforce_plus_plus", "reinforce_plus_plus_baseline", "rloo", "rloo_vectorized"),
        "tir_optimal_token_baseline",
    },
    "loss": {
        *("bypass_mode", "cispo", "clip_cov", "dppo_kl", "dppo_tv", "dro", "geo_mean", "gpg", "gspo", "kl_cov"),
        *("sapo", "vanilla"),
    },
}


def write_package(kind: str, name: str, parent: Path) -> Path:
    """Create `parent / name`, whole or not at all."""
    if kind not in HOOKS:
        raise ConfigError(f"Unknown kind {kind!r}. {suggest(kind, HOOKS)}")
    folder = parent / name
    _check_name(kind, name)
    if folder.exists():
        raise GrpoError(f"{folder} already exists. Choose another name, or move it away.")
    try:
        with TemporaryDirectory(dir=parent) as scratch:
            for path, text in _files(kind, name).items():
                Path(scratch, name, path).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name, path).write_text(text, encoding="utf-8")
            return Path(scratch, name).rename(folder)
    except OSError as error:
        raise GrpoError(f"Cannot create {folder}: {error.strerror}.") from None


def _files(kind: str, name: str) -> dict[str, str]:
    module = f"grpo_{name}"
    values = {
        "kind": kind,
        "name": name,
        "module": module,
        "distribution": module.replace("_", "-"),
        "version": version(BUILT_IN),
        "options": "reward.custom_reward_function.reward_kwargs" if kind == "reward" else f"grpo.options.{name}",
        "page": MANUAL_PAGES[kind],
    }
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"src/{module}/__init__.py": f"{kind}/plugin.py",
        f"src/{module}/recipes/recipe/{name}.yaml": f"{kind}/recipe.yaml",
        f"tests/test_{name}.py": f"{kind}/tests.py",
    }
    return {
        path: Template((TEMPLATES / f"{template}.in").read_text(encoding="utf-8")).substitute(values)
        for path, template in templates.items()
    }


def _check_name(kind: str, name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or len(name) > MAX_NAME:
        example = re.sub(r"[^a-z0-9]+", "_", name.lower()).lstrip("_0123456789")[:MAX_NAME].rstrip("_") or f"my_{kind}"
        raise ConfigError(
            f"{name!r} cannot name a function and a recipe. Use up to {MAX_NAME} lower-case letters, digits and single "
            f"underscores, as in {example}."
        )
    if keyword.iskeyword(name) or name in NOT_TEXT | _used_names(kind):
        raise ConfigError(f"{name!r} already means something in Python, YAML or the example's code. Choose another.")
    # Options are keyed by name alone, so a name of any kind is taken.
    owners = [f"{plugin.owner}'s {plugin.kind}" for plugin in installed().all() if plugin.name == name]
    owners += [f"{owner}'s recipe" for owner, _ in recipe_files.definitions("recipe", name)]
    if name in VERL_NAMES.get(kind, ()):
        owners.append(f"verl's {kind}")
    if find_spec(f"grpo_{name}") or any(entry.value == f"grpo_{name}" for _, entry in plugin_packages()):
        owners.append(f"the installed module grpo_{name}")
    if owners:
        raise ConfigError(f"The name {name!r} is taken by {owners[0]}. Choose another.")


def _used_names(kind: str) -> set[str]:
    """The names in the example's module, which a function of the same name could replace."""
    source = next(text for path, text in _files(kind, "NAME").items() if path.endswith("__init__.py"))
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)} | {HOOKS[kind]}
