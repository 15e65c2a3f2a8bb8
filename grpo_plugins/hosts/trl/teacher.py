"""Loads `grpo.teacher.model` as TRL loads a reference model."""

from typing import Any

from transformers import AutoConfig, AutoTokenizer
from trl.models import prepare_deepspeed, prepare_fsdp
from trl.trainer.utils import add_fused_lm_head, create_model_from_path

from grpo_plugins.core.config import TeacherConfig
from grpo_plugins.errors import ConfigError, raise_all
from grpo_plugins.hosts.common.vocabularies import vocabulary_problems


def load_teacher(trainer: Any, settings: TeacherConfig) -> Any:
    path, student, args = str(settings.model), trainer.model, trainer.args
    name, trust = f"grpo.teacher.model={path}", {"trust_remote_code": args.trust_remote_code}
    try:
        tokenizer, shape = AutoTokenizer.from_pretrained(path, **trust), AutoConfig.from_pretrained(path, **trust)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load {name}: {error}") from None
    raise_all(list(vocabulary_problems(name, (trainer._tokenizer, tokenizer), (student.config, shape))))

    attention = student.config._attn_implementation
    teacher = create_model_from_path(path, dtype=student.dtype, attn_implementation=attention, device_map=None, **trust)
    add_fused_lm_head(teacher.eval(), temperature=settings.temperature or trainer.temperature)
    if trainer.is_deepspeed_enabled:
        return prepare_deepspeed(teacher, trainer.accelerator)
    if trainer.is_fsdp_enabled:
        return prepare_fsdp(teacher, trainer.accelerator)
    return trainer.accelerator.prepare_model(teacher, evaluation_mode=True)
