"""Whether a run may continue from a checkpoint: only if it trains the same thing, or says that it means not to."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from grpo_plugins.core.config import MethodConfig
from grpo_plugins.core.method import Method
from grpo_plugins.core.rehearsal import rehearse
from grpo_plugins.dotted import flatten
from grpo_plugins.hosts.verl.run.state import latest_checkpoint, read_record, resumed_checkpoint, step_of
from grpo_plugins.hosts.verl.settings import ACTOR, CORRECTION, FSDP, MODEL, ROLLOUT, get, served_teachers
from grpo_plugins.provenance import (
    FILES,
    LENGTH,
    MIXTURE,
    PROMPTING,
    REWARD,
    SOURCE_FILES,
    TEMPLATE,
    TRAINING_DATA,
    differing,
    made_from,
    schedule_depends_on_length,
)
from grpo_plugins.toys.assets import toy_name

INPUTS = (TRAINING_DATA, TEMPLATE, *MIXTURE, *REWARD, *PROMPTING)
# The saved place in the data means something else if one of these differs.
DATA_ORDER = [
    f"data.{name}"
    for name in ("train_batch_size", "shuffle", "seed", "train_max_samples", "max_prompt_length", "prompt_key")
] + ["data.filter_overlong_prompts", "data.dataloader_num_workers", "data.custom_cls.name"]
OPTIMIZER = f"{ACTOR}.optim"
OBJECTIVE = [
    *(f"{ROLLOUT}.{name}" for name in ("n", "temperature", "top_p", "top_k", "response_length")),
    *(f"{ACTOR}.{name}" for name in ("ppo_mini_batch_size", "ppo_epochs", "use_kl_loss", "kl_loss_coef")),
    *(f"{ACTOR}.entropy_coeff", f"{MODEL}.lora_rank", f"{MODEL}.lora_alpha"),
    *(f"{CORRECTION}.{name}" for name in ("rollout_is", "rollout_rs", "bypass_mode")),
]
# verl derives the first from the run's length, which may grow. The others say how, not what, the engine computes.
FREE = [f"{OPTIMIZER}.{name}" for name in ("total_training_steps", "_target_", "use_checkpoint_opt_param_scheduler")]


def identity(config: DictConfig, method: Method) -> dict[str, Any]:
    """The method and the model."""
    facts = method.config.model_dump(exclude={"options", "skip_dead_work"})
    for part in method.parts.all():
        facts |= {f"options.{part.name}.{name}": value for name, value in part.options.items()}
    facts |= {f"teacher.{name}": value for name, value in facts.pop("teacher").items()}
    facts = {f"grpo.{key}": value for key, value in facts.items()} | {f"{MODEL}.path": get(config, f"{MODEL}.path")}
    return json.loads(json.dumps(facts | rehearse(method).passed_on, default=str))


def description(config: DictConfig, method: Method) -> dict[str, Any]:
    """What a checkpoint records of the run that trained it."""
    return {"method": identity(config, method), "settings": _settings(config), "made_from": made_from(config, INPUTS)}


def origins(config: DictConfig, method: Method) -> dict[str, Any]:
    """Return what run.json says of the run's inputs. Call it before the run folder's files are rewritten.

    `changed_after` has the keys that were changed on resuming, by step. It keeps the run apart from those that had
    these settings throughout.
    """
    resumed, changed = resumed_checkpoint(config), {}
    if resumed and latest_checkpoint(config):
        keys, earlier = list(changes(config, method, resumed)), _earlier_config(config)
        if earlier and schedule_depends_on_length(flatten(OmegaConf.to_container(earlier))):
            keys += [key for key in LENGTH if get(earlier, key) != get(config, key)]
        # An earlier change at this very step left no checkpoint, so nothing remains of it.
        kept = _run_json(config).get("changed_after", {}).items()
        changed = {step: names for step, names in kept if int(step) < step_of(resumed)}
        changed |= {str(step_of(resumed)): keys} if keys else {}
    return {"made_from": made_from(config), "changed_after": changed}


def _settings(config: DictConfig) -> dict[str, Any]:
    optimizer = flatten(OmegaConf.to_container(get(config, OPTIMIZER), resolve=True), OPTIMIZER)
    settings = {key: value for key, value in optimizer.items() if key not in FREE}
    served = served_teachers(config)
    routes = [[get(config, key.replace("model_path", "key")), path] for key, path in served.items()]
    settings["distillation.teacher_models"] = [*routes, config.distillation.teacher_key] if served else None
    return settings | {key: get(config, key) for key in (*DATA_ORDER, *OBJECTIVE)}


def changes(config: DictConfig, method: Method, checkpoint: Path) -> dict[str, str]:
    """Each key that differs from the run that trained the checkpoint, with a few words on what it was."""
    record = read_record(checkpoint)
    current = identity(config, method) | _settings(config) | made_from(config, INPUTS)
    if "made_from" not in record:
        record = _completed(record, config)
    before = record.get("settings", {}) | record["made_from"]
    if "method" in record:
        defaults = {f"grpo.{key}": value for key, value in MethodConfig().model_dump().items()}
        before = defaults | record["method"] | before
    for facts in (before, current):
        if toy := toy_name(facts.get(f"{MODEL}.path", "")):
            facts[f"{MODEL}.path"] = toy
    other = {key: "held other data" if key == TRAINING_DATA else "held other code" for key in FILES}
    return {key: f"{key} {other.get(key, f'was {before[key]}')}" for key in differing(before, current)}


def _completed(record: dict[str, Any], config: DictConfig) -> dict[str, Any]:
    """Fill in what a checkpoint from before 0.4.0 does not record, from the run folder that holds it."""
    earlier = _earlier_config(config)
    inputs = made_from(earlier, INPUTS) if earlier else {}
    files = inputs.get(TRAINING_DATA) or made_from(config, [TRAINING_DATA])[TRAINING_DATA] or [""]
    if "data" in record and not files[0].startswith("toy:"):  # a toy's bytes change with the library that writes them
        inputs[TRAINING_DATA] = record["data"] or None
    elif earlier and _file_names(earlier) != _file_names(config):
        inputs[TRAINING_DATA] = None
    record = (record or _run_json(config)) | {"made_from": inputs}
    if earlier and "settings" not in record:
        record["settings"] = _settings(earlier)
        del record["settings"][f"{ACTOR}.kl_loss_coef"]  # that file shows the recipe's value in its place
    return record


def _file_names(config: DictConfig) -> list[str]:
    files = get(config, TRAINING_DATA) or []
    return [os.path.basename(name) for name in ([files] if isinstance(files, str) else files)]


def _run_file(config: DictConfig, name: str) -> Path | None:
    """Return the file that an earlier start left in the run's folder, if the checkpoints there are its own."""
    path = Path(config.run_dir or ".", name).expanduser()
    return path if config.run_dir and latest_checkpoint(config) and path.exists() else None


def _earlier_config(config: DictConfig) -> DictConfig | None:
    path = _run_file(config, "config.yaml")
    return DictConfig(OmegaConf.load(path)) if path else None


def _run_json(config: DictConfig) -> dict[str, Any]:
    path = _run_file(config, "run.json")
    return json.loads(path.read_text()) if path else {}


def data_starts_again(changed: dict[str, str]) -> bool:
    return bool(changed.keys() & {TRAINING_DATA, SOURCE_FILES, *DATA_ORDER})


def resume_problems(config: DictConfig, method: Method) -> list[str]:
    """Refuse a resume that would mix two runs, or overwrite one.

    verl resumes from any checkpoint that it finds, whatever trained it, and overwrites any that it meets.
    """
    folder, latest = get(config, "run_dir"), latest_checkpoint(config)
    resumed = resumed_checkpoint(config)
    if config.trainer.resume_mode == "resume_path" and not resumed:
        return ["trainer.resume_mode=resume_path needs trainer.resume_from_path."]
    if config.trainer.resume_mode != "resume_path" and config.trainer.resume_from_path:
        return ["trainer.resume_from_path has no effect without trainer.resume_mode=resume_path."]
    if folder and latest and not (resumed and resumed.resolve() == latest.resolve()):
        start = f"resuming from {resumed}" if resumed else "a fresh start"
        return [f"{folder} holds checkpoints that {start} would overwrite. Choose another folder."]
    steps = config.trainer.total_training_steps
    if latest and steps and step_of(latest) > steps and resumed == latest:
        return [f"{latest} is past trainer.total_training_steps={steps}. Raise that, or choose another folder."]
    changed = changes(config, method, resumed) if resumed else {}
    if resumed and changed and not config.resume_other_method:
        return [
            f"{resumed} was trained by another method or with other settings ({', '.join(changed.values())}). "
            "Choose another folder, or continue it under the new ones with resume_other_method=true."
            + _way_back(changed, read_record(resumed).get("method", {}))
        ]
    stuck = [words for key, words in changed.items() if key.startswith(OPTIMIZER) and not _can_change(config, key)]
    if stuck:
        return [
            f"verl would restore the optimiser's settings from {resumed} ({', '.join(stuck)}). Set them back, or start "
            f"a new optimiser with {ACTOR}.checkpoint.load_contents=[model]."
        ]
    return []


def _way_back(changed: dict[str, str], before: dict[str, Any]) -> str:
    """The overrides that restore the method, if nothing else differs. A release may have changed the recipe."""
    follows = {f"{ACTOR}.ppo_mini_batch_size"} if "grpo.updates_per_rollout" in changed else set()
    keys = [key for key in changed if key not in follows]
    if not all(key.startswith("grpo.") and key in before and not isinstance(before[key], dict) for key in keys):
        return ""
    words = [f"++{key}={json.dumps(before[key], separators=(',', ':'))}" for key in keys]
    return f" To go on as it was, add `{shlex.join(words)}`."


def _can_change(config: DictConfig, key: str) -> bool:
    """Whether an optimiser setting may change on resuming.

    On FSDP our worker puts the new values back after loading, which cannot turn one optimiser into another.
    """
    if "optimizer" not in get(config, f"{ACTOR}.checkpoint.load_contents"):
        return True
    return get(config, f"{ACTOR}.strategy") in FSDP and key not in (
        f"{OPTIMIZER}.optimizer",
        f"{OPTIMIZER}.optimizer_impl",
    )
