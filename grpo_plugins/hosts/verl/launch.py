"""Turns a recipe and overrides into verl's stock command, and checks that command without running it."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from hydra import compose, initialize_config_module
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

from grpo_plugins import recipe_files
from grpo_plugins.draws import derive_seed
from grpo_plugins.errors import ConfigError, GrpoError, suggest
from grpo_plugins.hosts.verl.preflight import preflight
from grpo_plugins.hosts.verl.savings import Savings, find_savings
from grpo_plugins.hosts.verl.settings import MODEL, get, method_of
from grpo_plugins.hosts.verl.user_settings import OWN_RECIPE
from grpo_plugins.method import Method

GROUPS = ("machine", "task")


@dataclass(frozen=True)
class Launch:
    arguments: list[str]
    config: DictConfig
    method: Method
    savings: Savings

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-m", "verl.trainer.main_ppo", *self.arguments]


def prepare_launch(recipe: str, overrides: Sequence[str], out: Path) -> Launch:
    """Raises GrpoError for anything that would stop or spoil the run."""
    chosen, flags = _split_groups(overrides)
    selection = _select_recipe(recipe, out)
    with _short_errors():
        alone = _compose(selection)
    inherited = alone.hydra.runtime.choices
    if not inherited.get("machine"):
        chosen.setdefault("machine", "gpu" if torch.cuda.is_available() else "cpu")
    flags = [f"run_dir={_quoted(out)}", f"hydra.run.dir={_quoted(out / 'hydra')}", *flags]
    if alone.trainer.default_local_dir.startswith("checkpoints/verl_examples/"):
        flags.insert(1, f"trainer.default_local_dir={_quoted(out / 'checkpoints')}")

    def arguments() -> list[str]:
        # Later groups win, so a user's recipe file has the last word over the conveniences.
        groups = [
            f"{'' if inherited.get(group) else '+'}{group}={chosen[group]}" for group in GROUPS if group in chosen
        ]
        return [*groups, *selection, *flags]

    with _short_errors():
        config = _compose(arguments())
        own_data = inherited.get("task") or get(config, "data.train_files") != "~/data/rlhf/gsm8k/train.parquet"
        if "task" not in chosen and not own_data:
            columns = {column for part in method_of(config).parts.all() for column in part.traits.columns}
            chosen["task"] = "toy_constraints" if "n_constraints" in columns else "toy_math"
            config = _compose(arguments())
        preflight(config)
        method = method_of(config)
        OmegaConf.to_container(config.actor_rollout_ref, resolve=True)
    _verl_accepts(config)
    return Launch(arguments(), config, method, find_savings(config, method, _model_facts(config)))


def _split_groups(overrides: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    chosen, flags = {}, []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key in ("recipe", "run_dir"):
            raise ConfigError(f"Leave out {override}: use {'RECIPE' if key == 'recipe' else '--out'}.")
        if key not in GROUPS:
            flags.append(override)
        elif value in recipe_files.members(key):
            chosen[key] = value
        else:
            raise ConfigError(f"Unknown {key} {value!r}. {suggest(value, recipe_files.members(key))}")
    return chosen, flags


def _select_recipe(recipe: str, out: Path) -> list[str]:
    path = recipe_files.find_recipe(recipe)
    if recipe in recipe_files.recipe_names():
        return [f"+{path.parent.name}={path.stem}"]
    # Hydra finds files only by group, so the run keeps a copy there, completed with what every recipe needs.
    recipe_files.method_block(path)
    content = recipe_files.read_yaml(path)
    parents = recipe_files.parents(content)
    if not any(parent.startswith(("recipe/", "papers/")) for parent in parents):
        parents.append("recipe/_base")
    content.defaults = [*({f"/{group}": name} for group, name in (p.split("/") for p in parents)), "_self_"]
    text = "# @package _global_\n" + OmegaConf.to_yaml(content)
    name = f"{re.sub(r'[^A-Za-z0-9_]', '_', path.stem)}_{derive_seed(text) % 16**8:08x}"
    copy = out / "recipes" / OWN_RECIPE / f"{name}.yaml"
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text(text, encoding="utf-8")
    return [f"hydra.searchpath=[{_quoted(f'file://{copy.parents[1]}')}]", f"+{OWN_RECIPE}={name}"]


def _quoted(path: Path | str) -> str:
    """A path as a Hydra value that stays text."""
    text = str(path)
    if re.fullmatch(r"[\w/.:-]+", text, re.ASCII):
        return text
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def _compose(arguments: list[str]) -> DictConfig:
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", arguments, return_hydra_config=True)


@contextlib.contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(_explain(error)) from None


def _explain(error: Exception) -> str:
    cause = error.__cause__
    key = getattr(cause, "full_key", None)
    if key and "Could not override" in str(error):
        siblings = _siblings(cause, key)
        return f"There is no setting {key}. {siblings} To add a new key, write ++{key}=..."
    return "\n".join(str(error).split("Config search path:")[0].strip().splitlines()[:6])


def _siblings(cause: BaseException | None, key: str) -> str:
    parent = getattr(cause, "parent_node", None)
    return suggest(key.rpartition(".")[2], map(str, parent)) if isinstance(parent, DictConfig) else ""


def _verl_accepts(config: DictConfig) -> None:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            validate_config(config, need_reference_policy(config), use_critic=False)
            omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    except Exception as error:
        raise ConfigError(f"verl rejects the settings: {error.__cause__ or error}") from None


def _model_facts(config: DictConfig) -> dict:
    path = get(config, f"{MODEL}.path")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise GrpoError(f"Cannot load {MODEL}.path={path}: {cause}") from None
    if not model.tokenizer.chat_template:
        raise ConfigError(f"{path} has no chat template. Set {MODEL}.custom_chat_template.")
    return model.hf_config.to_dict()
