"""The types of the settings that the other checks calculate with. verl's config declares none."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError
from pydantic import Field, TypeAdapter, ValidationError

from grpo_plugins.api.options import Count, NonNegative, Positive
from grpo_plugins.hosts.verl.checks.sizes import CONTEXT, EXPERT, PIPELINE, REPLICA, TENSOR, TOKEN_BUDGETS, VIRTUAL
from grpo_plugins.hosts.verl.settings import ACTOR, MODEL, ROLLOUT

VALIDATION = f"{ROLLOUT}.val_kwargs"
TYPES: list[tuple[Any, list[str]]] = [
    (Count, ["data.train_batch_size", f"{ROLLOUT}.n", f"{VALIDATION}.n", f"{ACTOR}.ppo_epochs"]),
    (
        Count,
        ["trainer.total_epochs", "data.max_prompt_length", f"{ROLLOUT}.prompt_length", f"{ROLLOUT}.response_length"],
    ),
    (Count, ["trainer.nnodes", "trainer.n_gpus_per_node", *REPLICA, TENSOR, PIPELINE, CONTEXT, EXPERT]),
    (Count, [f"{ACTOR}.ulysses_sequence_parallel_size", f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size"]),
    (Count, list(TOKEN_BUDGETS)),
    (Count | None, ["trainer.total_training_steps", "data.val_batch_size", f"{ROLLOUT}.max_model_len", VIRTUAL]),
    (int, ["data.train_max_samples", "data.val_max_samples", "trainer.test_freq", "trainer.save_freq"]),
    (int, [f"{MODEL}.lora_rank", f"{MODEL}.lora.rank", f"{ACTOR}.fsdp_config.fsdp_size"]),
    (NonNegative, [f"{ROLLOUT}.temperature", f"{VALIDATION}.temperature"]),
    (Annotated[Positive, Field(le=1)], [f"{ROLLOUT}.top_p", f"{VALIDATION}.top_p"]),
    (Annotated[int, Field(ge=-1)], [f"{ROLLOUT}.top_k", f"{VALIDATION}.top_k"]),
    (Annotated[Positive, Field(le=86400)] | None, ["reward_timeout"]),
    (bool, ["resume_other_method"]),
    (Literal["few", "all", "none"], ["store_samples"]),
]


def type_problems(config: DictConfig) -> Iterator[str]:
    for kind, keys in TYPES:
        for key in keys:
            try:
                if (value := OmegaConf.select(config, key, default=...)) is not ...:
                    TypeAdapter(kind).validate_python(value, strict=True)
            except ValidationError as error:
                yield f"{key}={value}: {error.errors()[0]['msg']}."
            except InterpolationResolutionError:  # it is derived from another key, which is the one to report
                continue
