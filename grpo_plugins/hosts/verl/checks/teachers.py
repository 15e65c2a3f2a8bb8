"""Whether a run has the one teacher that its method needs, and whether that teacher fits the student."""

from collections.abc import Collection, Iterator
from typing import Any

from omegaconf import DictConfig
from verl.utils.config import omega_conf_to_dataclass

from grpo_plugins.core.method import Method
from grpo_plugins.hosts.verl.checks.advice import paste, written
from grpo_plugins.hosts.verl.checks.engines import architecture
from grpo_plugins.hosts.verl.checks.model_files import ModelUnreadable, load_model_files
from grpo_plugins.hosts.verl.checks.sizes import ROLLOUT_TENSOR, model_split
from grpo_plugins.hosts.verl.settings import ROLLOUT, get, served_teachers
from grpo_plugins.hosts.verl.teacher.model import input_mismatches, mismatches, with_teacher_as_model

VERLS_LOSS = "distillation.distillation_loss"
VERLS_DEFAULTS = {"loss_mode": "k3", "use_policy_gradient": False, "use_task_rewards": True}


def teacher_problems(config: DictConfig, method: Method, typed: Collection[str]) -> Iterator[str]:
    readers, hinting = method.parts.declaring("teacher"), method.parts.declaring("hints")
    model = method.config.teacher.model
    if not config.distillation.enabled:
        if readers and not (model or hinting):
            yield (
                f"{readers[0]} needs a teacher. Name a model with grpo.teacher.model=PATH, start verl's servers with "
                "distillation.enabled=true, or let the model teach itself with grpo.shapers=[show_solution]."
            )
        return
    off = paste(config, {"distillation.enabled": False})
    if not readers:
        yield (
            f"distillation.enabled=true conflicts with the recipe, since grpo.loss={method.config.loss} reads no "
            f"teacher. Use the recipe opd or grpo_opd, or add {off}."
        )
    elif model:
        yield f"grpo.teacher.model and distillation.enabled=true each name a teacher. Remove the first, or add {off}."
    elif hinting:
        yield f"verl's teacher servers score a row before {hinting[0]} can give it a hint. Use grpo.teacher.model."
    else:
        yield from _server_problems(config, method)
        yield from _verls_loss(config, method, typed)


def _server_problems(config: DictConfig, method: Method) -> Iterator[str]:
    temperature = method.config.teacher.temperature
    follows_student = get(config, f"{ROLLOUT}.temperature") == 1 and not method.declares("own_temperature")
    if temperature != 1 and (temperature or not follows_student):
        yield (
            "verl's teacher servers score at temperature 1, so a student that is scored at another would be pulled "
            "away even from a copy of itself. Use grpo.teacher.model, or accept it with `grpo.teacher.temperature=1`."
        )
    for key in served_teachers(config):
        if get(config, engine := key.replace("model_path", "inference.name")) == "transformers":
            yield f"{engine}=transformers cannot score a prompt. Use vllm or sglang there, or grpo.teacher.model."
    try:
        omega_conf_to_dataclass(config.distillation)
    except Exception as error:
        yield f"verl rejects the settings of distillation: {error.__cause__ or error}"


def _verls_loss(config: DictConfig, method: Method, typed: Collection[str]) -> Iterator[str]:
    """Refuse keys of verl's distillation loss that disagree with grpo.loss, which takes its place."""
    loss = method.parts.kl if method.parts.kl and method.parts.kl.traits.teacher else method.parts.loss
    options = loss.options if loss else {}
    agreeing: dict[str, list[Any]] = {
        "loss_mode": ["k1", "kl"],
        "use_policy_gradient": [True],
        "use_task_rewards": [method.needs_reward],
        "distillation_loss_coef": [options.get("beta", 1.0)],
        "loss_max_clamp": [options.get("clamp")],
        **{f"clip_ratio{end}": [0.2] for end in ("", "_low", "_high")},
    }
    defaults = VERLS_DEFAULTS | {"distillation_loss_coef": 1.0, "loss_max_clamp": None}
    for name, allowed in agreeing.items():
        key, value = f"{VERLS_LOSS}.{name}", get(config, f"{VERLS_LOSS}.{name}")
        if value not in allowed and (key in typed or value != defaults.get(name, allowed[0])):
            yield (
                f"{key}={written(value)} conflicts with the recipe, whose loss is set in grpo.loss and grpo.options. "
                f"Set it there, or add {paste(config, {key: allowed[0]})}."
            )


def teacher_model_problems(config: DictConfig, method: Method, student: Any, must_be_here: bool) -> Iterator[str]:
    """Refuse a teacher that does not fit the student. `student` is verl's config of that model."""
    colocated = method.config.teacher.model
    for key, path in ({"grpo.teacher.model": colocated} if colocated else served_teachers(config)).items():
        as_model, name = with_teacher_as_model(config, path), f"{key}={path}"
        try:
            teacher = load_model_files(as_model, key)
        except ModelUnreadable as error:
            if must_be_here:
                raise
            print(f"grpo-plugins: the teacher was not checked. {error}")
            continue
        yield from mismatches(name, student, teacher)
        yield from _context_problems(config, name, student, teacher)
        if colocated:
            yield from input_mismatches(name, student, teacher)
            shape = teacher.hf_config.get_text_config().to_dict()
            problems = model_split(as_model, shape) + architecture(as_model, shape)
            yield from (f"{name}: {problem}" for problem in problems if ROLLOUT_TENSOR not in problem)


def _context_problems(config: DictConfig, name: str, student: Any, teacher: Any) -> Iterator[str]:
    ours, theirs = (
        getattr(each.hf_config.get_text_config(), "max_position_embeddings", None) for each in (student, teacher)
    )
    longest = get(config, f"{ROLLOUT}.prompt_length") + get(config, f"{ROLLOUT}.response_length")
    if theirs and theirs < min(longest, ours or longest):
        yield (
            f"{name} has a context of {theirs} tokens, and a row may have {longest}. "
            "Lower data.max_prompt_length or data.max_response_length."
        )
