"""The model's config and tokenizer as verl loads them, without the weights."""

import contextlib
import copy
import io
from typing import Any

from omegaconf import DictConfig
from verl.utils.config import omega_conf_to_dataclass

from grpo_plugins.errors import ConfigError, GrpoError
from grpo_plugins.hosts.verl.settings import MODEL, get


class ModelUnreadable(GrpoError):
    """The model cannot be read here, though it may be on the cluster's nodes."""


def load_model_files(config: DictConfig, teacher_key: str | None = None) -> Any:
    """Load a model's config and tokenizer.

    `teacher_key` is the setting that named the model, if it is a teacher. That needs no chat template.
    """
    path = get(config, f"{MODEL}.path")
    section = copy.deepcopy(config.actor_rollout_ref.model)
    section.use_shm = False  # that would copy the weights into this machine's memory
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            model = omega_conf_to_dataclass(section)
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelUnreadable(f"Cannot load {teacher_key or f'{MODEL}.path'}={path}: {cause}") from None
    if model.processor is not None and model.processor.chat_template:
        model.tokenizer.chat_template = model.processor.chat_template
    if not (model.tokenizer.chat_template or teacher_key):
        raise ConfigError(f"{path} has no chat template. Set {MODEL}.custom_chat_template.")
    return model
