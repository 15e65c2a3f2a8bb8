"""Reads the method, and the facts that follow from it, out of verl's config."""

import math
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY, POLICY_LOSS_REGISTRY

from grpo_plugins.core.config import weight_cap
from grpo_plugins.core.method import Method

ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
MODEL = "actor_rollout_ref.model"
CORRECTION = "algorithm.rollout_correction"
FSDP = ("fsdp", "fsdp2")
MANAGER = "grpo_plugins.hosts.verl.rollout.manager.SamplingManager"
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
CUT_PARTS = {"left": "start", "right": "end", "middle": "middle"}
"""What each value of data.truncation cuts out of a long prompt. Under any other, verl raises an error."""
REGISTRIES: dict[str, dict[str, Any]] = {"estimator": ADV_ESTIMATOR_REGISTRY, "loss": POLICY_LOSS_REGISTRY}


def verl_names() -> dict[str, set[str]]:
    """The estimators and losses in verl's registries, without our drop-ins."""
    return {
        kind: {name for name, function in registry.items() if not hasattr(function, "plugin_name")}
        for kind, registry in REGISTRIES.items()
    }


def method_of(config: DictConfig) -> Method:
    budget = config.actor_rollout_ref.rollout.response_length
    method = Method.from_config(config.grpo, response_budget=budget, host_names=verl_names())
    stale_rows = method.config.trainer != "sync" and not uses_verl_correction(config)
    if (cap := weight_cap(method.config, method.parts, stale_rows)) == method.rollout_weight_cap:
        return method
    capped = method.config.model_copy(update={"rollout_weight_cap": cap})
    return Method(capped, response_budget=budget, host_names=verl_names())


def adopt_trainer_mode(config: DictConfig) -> None:
    """Move a script's own trainer_mode into grpo.trainer, since it would start verl's trainer with no recipe."""
    v1 = config.trainer.v1
    if not OmegaConf.is_interpolation(v1, "trainer_mode") and config.grpo.trainer in ("sync", v1.trainer_mode):
        config.grpo.trainer, v1.trainer_mode = v1.trainer_mode, "${grpo_trainer:${grpo.trainer}}"


def uses_verl_correction(config: DictConfig) -> bool:
    return any(get(config, f"{CORRECTION}.{key}") for key in ("rollout_is", "bypass_mode"))


def get(config: DictConfig, key: str) -> Any:
    """The value of a dotted key, or None where it is absent or not yet set."""
    return OmegaConf.select(config, key, throw_on_missing=False)


def mini_batch_size(prompts: int, updates: int) -> int:
    """Return the mini-batch size that gives this many updates.

    Mini-batches hold whole prompts, whatever the group size.
    """
    return max(prompts // updates, 1)


def updates_per_rollout(config: DictConfig) -> int:
    """Return the number of updates in force, which all other code asks for.

    A script may have set verl's mini-batch size itself.
    """
    return math.ceil(config.data.train_batch_size / config.actor_rollout_ref.actor.ppo_mini_batch_size)


def uses_verl_kl(config: DictConfig, method: Method) -> bool:
    """Whether verl's own KL term is on.

    `use_kl_loss` is also how a plugin gets its reference model; then verl's own term is off.
    """
    return bool(config.actor_rollout_ref.actor.use_kl_loss) and not method.declares("reference")


def served_teachers(config: DictConfig) -> dict[str, str]:
    """The model of each of verl's teacher servers, by the key that names it."""
    names = list(config.distillation.teacher_models) if config.distillation.enabled else []
    # verl drops its default entry once there are others.
    keys = [
        f"distillation.teacher_models.{name}.model_path" for name in names if name != "teacher_model" or len(names) == 1
    ]
    return {key: get(config, key) for key in keys if get(config, key)}


def uses_ref_settings(config: DictConfig) -> bool:
    """Whether a model is built from `actor_rollout_ref.ref`: a reference model that is not the actor, or a teacher."""
    return bool(get(config, "grpo.teacher.model") or (get(config, f"{ACTOR}.use_kl_loss") and not uses_lora(config)))


def uses_lora(config: DictConfig) -> bool:
    return any(get(config, f"{MODEL}.{key}") for key in ("lora_rank", "lora.rank", "lora_adapter_path"))


def replays_routing(config: DictConfig) -> bool:
    mode = get(config, f"{ACTOR}.{config.actor_rollout_ref.actor.strategy}.router_replay.mode")
    return mode not in (None, "disabled")


def end_tokens(model: Any) -> list[int]:
    """The tokens that end a response, from verl's model config. The tokenizer's own comes first."""
    extra = getattr(model.generation_config, "eos_token_id", None)
    tokens = [model.tokenizer.eos_token_id, *(extra if isinstance(extra, list) else [extra])]
    return [token for token in tokens if token is not None]


def attention_of(config: DictConfig) -> str:
    return get(config, f"{MODEL}.override_config.attn_implementation") or "flash_attention_2"


def sequence_ranks(config: DictConfig, role: str) -> int:
    """How many ranks of the `actor` or the `ref` share each sequence. On FSDP, either of two keys sets it."""
    section = config.actor_rollout_ref[role]
    if "megatron" in section:
        return section.megatron.context_parallel_size
    sizes = [get(section, f"{prefix}ulysses_sequence_parallel_size") or 1 for prefix in ("", "fsdp_config.")]
    return sizes[0] if sizes[0] > 1 else sizes[1]
