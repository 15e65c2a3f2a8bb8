"""The settings with which verl builds a teacher, and what such a model must have in common with the student."""

import copy
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from grpo_plugins.hosts.common.vocabularies import vocabulary_problems
from grpo_plugins.hosts.verl.settings import MODEL, get

REF = "actor_rollout_ref.ref"
STUDENTS_OWN = {
    **dict.fromkeys(f"{MODEL}.{name}" for name in ("hf_config_path", "tokenizer_path")),
    **dict.fromkeys(f"{MODEL}.{name}" for name in ("lora_adapter_path", "lora.adapter_path")),
    **dict.fromkeys((f"{MODEL}.lora_rank", f"{MODEL}.lora.rank"), 0),
    # Liger's buffers are sized once in a process, for the student.
    **dict.fromkeys((f"{MODEL}.use_liger", f"{MODEL}.mtp.enable", f"{REF}.megatron.use_dist_checkpointing"), False),
}
"""The settings that describe the student's files or shape, with the value that the teacher gets."""


def with_teacher_as_model(config: DictConfig, path: str) -> DictConfig:
    """Return a copy of the run's config, from which verl would build this teacher as its reference model."""
    config = copy.deepcopy(config)
    for key, value in {**STUDENTS_OWN, f"{MODEL}.path": path}.items():
        if get(config, key):
            OmegaConf.update(config, key, value)
    model = config.actor_rollout_ref.model
    model.override_config = {name: value for name, value in model.override_config.items() if "attn_impl" in name}
    return config


def mismatches(name: str, student: Any, teacher: Any) -> Iterator[str]:
    """Yield the ways in which a teacher does not fit the student.

    Both models are verl's model configs. `name` is the setting that names the teacher.
    """
    return vocabulary_problems(name, (student.tokenizer, teacher.tokenizer), (student.hf_config, teacher.hf_config))


def input_mismatches(name: str, student: Any, teacher: Any) -> Iterator[str]:
    """Refuse a teacher that cannot read the student's inputs.

    A teacher on the learner's GPUs also gets the positions and images that were prepared for the student.
    """
    if type(student.processor) is not type(teacher.processor):
        yield (
            f"{name} and the student prepare images and positions differently, or only one of them reads images. "
            "Choose a teacher of the student's kind, or serve it with verl's distillation.*."
        )
