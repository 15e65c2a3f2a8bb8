"""Turns a recipe and overrides into verl's stock command, and checks that command without running it."""

import contextlib
import copy
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from hydra import compose, initialize_config_module
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

from grpo_plugins.api.draws import derive_seed
from grpo_plugins.core import recipe_files
from grpo_plugins.core.method import Method
from grpo_plugins.core.recipe_files import OWN_RECIPE
from grpo_plugins.core.references import check_references, text_work
from grpo_plugins.credentials import Secrets
from grpo_plugins.dotted import flatten
from grpo_plugins.errors import ConfigError, raise_all, suggest
from grpo_plugins.hosts.verl.checks.data import scored_from_data
from grpo_plugins.hosts.verl.checks.data_files import VERLS_VAL_FILES, DataFile
from grpo_plugins.hosts.verl.checks.preflight import Review
from grpo_plugins.hosts.verl.checks.recipe_keys import unread_keys
from grpo_plugins.hosts.verl.checks.typed_keys import key_of
from grpo_plugins.hosts.verl.learner.savings import Savings, find_savings
from grpo_plugins.hosts.verl.local import ROLLOUT_NAME
from grpo_plugins.hosts.verl.settings import ACTOR, ROLLOUT, get, method_of, uses_lora
from grpo_plugins.toys.assets import MODULES as TOYS

GROUPS = ("machine", "task")
# A script of verl's names its estimator, since the default needs a critic, or at least says how to batch.
SCRIPT_KEYS = (
    "algorithm.adv_estimator",
    *(f"{ACTOR}.{name}" for name in ("use_dynamic_bsz", "ppo_micro_batch_size_per_gpu", "ppo_micro_batch_size")),
)


@dataclass(frozen=True)
class Launch:
    arguments: list[str]
    config: DictConfig
    method: Method
    savings: Savings
    findings: dict[str, str]
    """A line on each data split, and on the reward."""
    changes: list[str]
    """What the recipe changes in the same command without it."""
    reward_failure: str | None
    """Why one call of the reward function failed here. On other rows, or on the cluster, it may work."""

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-m", "verl.trainer.main_ppo", *self.arguments]

    @property
    def secrets(self) -> Secrets:
        return Secrets(os.environ, flatten(OmegaConf.to_container(self.config)))


def prepare_launch(recipe: str, overrides: Sequence[str], out: Path) -> Launch:
    """Compose and check a run. Raise GrpoError for anything that would stop or spoil it."""
    chosen, flags = _split_groups(recipe, overrides)
    own = recipe_files.load_recipe(recipe)
    selection, flags = _select_recipe(recipe, flags, out)
    inherited = set(own.hydra.runtime.choices)
    if "task" not in {*chosen, *inherited} and (own.sources or any(map(_is_about_sources, flags))):
        chosen["task"] = "sources"
    if "machine" not in {*chosen, *inherited} and (machine := _default_machine(flags, own, chosen.get("task"))):
        chosen["machine"] = machine
    flags = [f"run_dir={_quoted(out)}", f"hydra.run.dir={_quoted(out / 'hydra')}", *flags]
    if "default_local_dir" not in own.trainer:
        flags.insert(1, f"trainer.default_local_dir={_quoted(out / 'checkpoints')}")
    toy = "task" not in {*chosen, *inherited}
    if toy:
        chosen["task"] = "toy_math"

    def arguments() -> list[str]:
        # Later groups win, so a user's recipe file has the last word over the conveniences.
        groups = [f"{'' if group in inherited else '+'}{group}={chosen[group]}" for group in GROUPS if group in chosen]
        return [*groups, *selection, *flags]

    with _short_errors(), initialize_config_module("verl.trainer.config", version_base=None):
        config = _compose(arguments())
        if recipe not in recipe_files.recipe_names():
            raise_all(unread_keys(Path(recipe), own, config))
        if toy and (task := _task_for(config)) != chosen["task"]:
            chosen = {group: name for group, name in (chosen | {"task": task}).items() if name}
            config = _compose(arguments())
        if toy and "task" not in chosen and "machine" in {*chosen, *inherited} and (task := _prepared_task(config)):
            chosen["task"] = task
            config = _compose(arguments())
        if files := _prepared_validation(config, flags):
            flags.append(f"data.val_files=[{','.join(map(_quoted, files))}]")
            config = _compose(arguments())
        return _checked(arguments(), config)


def _checked(arguments: list[str], config: DictConfig) -> Launch:
    review = Review(config)
    with review.going_on():
        OmegaConf.to_container(config.actor_rollout_ref, resolve=True)
        validate_as_verl(config)
    review.read_inputs(must_be_here=True, quick=True)
    with review.going_on():
        savings = find_savings(config, review.method, review.model.hf_config.to_dict())
    with review.going_on():
        if (failure := review.call_reward()) and review.problems:
            review.problems.append(failure)
    review.conclude()
    return Launch(arguments, config, review.method, savings, review.findings, review.changes, failure)


def _default_machine(flags: list[str], own: DictConfig, task: str | None) -> str | None:
    """Return the machine that suits the flags, or None for a whole verl script, which is checked and run as it is."""
    given = {key_of(flag): flag.partition("=")[2].strip("'\"") for flag in flags}
    engine = given.get(f"{ROLLOUT}.name") or get(own, f"{ROLLOUT}.name") or ROLLOUT_NAME
    if engine != ROLLOUT_NAME and any(key in given for key in SCRIPT_KEYS):
        return None
    if given.get("model_engine") == "megatron":
        return "megatron"
    real_task = "data.train_files" in given or "train_files" in (own.get("data") or {}) or task not in (None, *TOYS)
    if engine != ROLLOUT_NAME or (real_task and os.getenv("RAY_ADDRESS") not in (None, "", "local")):
        return "fsdp"
    return "gpu" if torch.cuda.is_available() else "cpu"


def _task_for(config: DictConfig) -> str | None:
    """The toy task that suits a run composed with toy_math, or None if the run names its own data."""
    data: Any = OmegaConf.to_container(config.data)
    if not str(data["train_files"]).startswith("${grpo_toy:"):
        return None
    if get(config, f"{ROLLOUT}.name") != ROLLOUT_NAME:
        raise ConfigError(
            "A cluster machine needs data: add +task=math or +task=constraints, and data.train_files=FILE. "
            "To try a toy task, use +machine=cpu or +machine=gpu."
        )
    if method_of(config).turn_readers:
        return "toy_agent"
    columns = {column for part in method_of(config).parts.all() for column in part.traits.columns}
    return "toy_constraints" if "n_constraints" in columns else "toy_math"


def _training_files(config: DictConfig) -> list[Path]:
    names = config.data.train_files
    return [Path(str(name)).expanduser() for name in ([names] if isinstance(names, str) else names or [])]


def _prepared_task(config: DictConfig) -> str | None:
    """The task that `prepare` left as the data_source, if the run names no reward. verl has no rule for that name."""
    paths = _training_files(config)
    if get(config, "reward.custom_reward_function.path") or get(config, "custom_reward_function.path"):
        return None
    if get(config, "data.custom_cls.path") or not all(path.suffix == ".parquet" and path.is_file() for path in paths):
        return None
    files = [DataFile(str(path)) for path in paths]
    sources = {file.first_row.get("data_source") if scored_from_data(config, file) else None for file in files}
    return next((task for task in recipe_files.members("task") if sources == {task} and task not in TOYS), None)


def _prepared_validation(config: DictConfig, flags: list[str]) -> list[Path]:
    """The files that `prepare` left beside the training files, if the run names no validation data itself."""
    if config.data.val_files != VERLS_VAL_FILES or "data.val_files" in map(key_of, flags):
        return []
    beside = [path.parent / f"{path.stem}.val.parquet" for path in _training_files(config)]
    return [path for path in beside if path.is_file()]


def _is_about_sources(override: str) -> bool:
    return key_of(override).partition(".")[0] == "sources"


def _split_groups(recipe: str, overrides: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    chosen, flags = {}, []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if (key, value) == recipe_files.group_and_name(recipe):  # from a script that has it already
            continue
        if key in ("recipe", "run_dir"):
            raise ConfigError(f"Leave out {override}: use {'RECIPE' if key == 'recipe' else '--out'}.")
        if _is_about_sources(override) and not override.startswith("~"):  # Hydra knows none of their keys beforehand
            flags.append(f"++{override.lstrip('+')}")
        elif key not in GROUPS:
            flags.append(override)
        elif value in recipe_files.members(key):
            chosen[key] = value
        else:
            raise ConfigError(f"Unknown {key} {value!r}. {suggest(value, recipe_files.members(key))}")
    return chosen, flags


def _select_recipe(recipe: str, flags: list[str], out: Path) -> tuple[list[str], list[str]]:
    """Return the overrides that select the recipe, and the flags that remain."""
    if recipe in recipe_files.recipe_names():
        return ["+{}={}".format(*recipe_files.group_and_name(recipe))], flags
    text = recipe_files.as_group_member(Path(recipe))
    name = f"{re.sub(r'[^A-Za-z0-9_]', '_', Path(recipe).stem)}_{derive_seed(text) % 16**8:08x}"
    kept = out / "recipes" / OWN_RECIPE / f"{name}.yaml"
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.write_text(text, encoding="utf-8")
    # Hydra takes one search path, so the user's own folders join ours.
    theirs = [flag for flag in flags if key_of(flag) == "hydra.searchpath"]
    folders = [_quoted(f"file://{kept.parents[1]}"), *(flag.partition("=")[2].strip("[] ") for flag in theirs[-1:])]
    selection = [f"hydra.searchpath=[{','.join(filter(None, folders))}]", f"+{OWN_RECIPE}={name}"]
    return selection, [flag for flag in flags if flag not in theirs]


def _quoted(path: Path | str) -> str:
    """A path as a Hydra value that stays text."""
    text = str(path)
    if re.fullmatch(r"[\w/.:-]+", text, re.ASCII):
        return text
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def _compose(arguments: list[str]) -> DictConfig:
    for argument in arguments:
        text_work(argument)  # It refuses what Hydra's parser would choke on.
    config = compose("ppo_trainer", arguments, return_hydra_config=True)
    check_references(config)
    return config


@contextlib.contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        key, parent = (getattr(error.__cause__, name, None) for name in ("full_key", "parent_node"))
        if key and isinstance(parent, DictConfig) and "Could not override" in str(error):
            near = suggest(key.rpartition(".")[2], map(str, parent))
            raise ConfigError(f"There is no setting {key}. {near} To add a new key, write ++{key}=...") from None
        lines = str(error).split("Config search path:")[0].strip().splitlines()
        raise ConfigError("\n".join(lines[:6])) from None


def validate_as_verl(config: DictConfig) -> None:
    """verl's own validation, and the conversions that its workers make later."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            validate_config(_without_vllm(config), need_reference_policy(config), use_critic=False)
            omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
            if need_reference_policy(config) or get(config, "grpo.teacher.model"):
                omega_conf_to_dataclass(_as_actor(config.actor_rollout_ref.ref))
    except Exception as error:
        raise ConfigError(f"verl rejects the settings: {error.__cause__ or error}") from None


def _as_actor(ref: DictConfig) -> DictConfig:
    ref = copy.deepcopy(ref)
    with open_dict(ref):
        for name in ("micro_batch_size", "micro_batch_size_per_gpu", "max_token_len_per_gpu"):
            ref[f"ppo_{name}"] = ref.pop(f"log_prob_{name}")
        ref.use_dynamic_bsz = ref.pop("log_prob_use_dynamic_bsz")
    return ref


def _without_vllm(config: DictConfig) -> DictConfig:
    """To check a LoRA adapter's rank verl imports vLLM, which is slow, and which a login node need not have."""
    if get(config, f"{ROLLOUT}.name") != "vllm" or not uses_lora(config):
        return config
    config = copy.deepcopy(config)
    config.actor_rollout_ref.model.lora.merge = True
    return config
