"""Settings that verl accepts and then ignores, or applies to something else."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from grpo_plugins.dotted import flatten
from grpo_plugins.hosts.verl.checks.advice import paste, skippable
from grpo_plugins.hosts.verl.checks.sizes import CONTEXT, EXPERT, EXPERT_TENSOR, PIPELINE, TENSOR, VIRTUAL
from grpo_plugins.hosts.verl.settings import ACTOR, CUT_PARTS, FSDP, MODEL, ROLLOUT, get, uses_ref_settings

OLD_REWARD_SECTIONS = ("custom_reward_function", "reward_model", "sandbox_fusion")
# Each engine reads only its own key: (FSDP's, Megatron's).
LORA_KEYS = [("lora_rank", "lora.rank"), ("lora_adapter_path", "lora.adapter_path"), ("lora_alpha", "lora.alpha")]
# The keys under `lora` that only Megatron reads, with their defaults.
MEGATRON_LORA = {
    "dropout": 0,
    "lora_plus_ratio": 1,
    "experts_shared_outer_loras": False,
    "normalize_moe_lora": False,
    "share_expert_adapters": True,
}


@skippable
def ignored_settings(config: DictConfig, typed: Collection[str]) -> list[str]:
    """Return the settings that verl would ignore.

    `typed` holds the keys that the user gave, which count even at their default.
    """
    problems = [*_old_reward_keys(config, typed), *_data(config), *_sampling(config, typed), *_lora(config, typed)]
    problems += [*_reward_preset(config), *_copies_of_model_keys(config, typed)]
    if not config.trainer.use_v1:
        problems.append(_ignored(config, "trainer.use_v1", "It has only its V1 trainer. Add `trainer.use_v1=true`."))
    if get(config, f"{ACTOR}.strategy") == "megatron":
        return [*problems, *_megatron(config, typed)]
    clip = get(config, f"{ACTOR}.grad_clip")
    if (f"{ACTOR}.grad_clip" in typed or clip not in (None, 1)) and clip != get(config, f"{ACTOR}.optim.clip_grad"):
        problems.append(_ignored(config, f"{ACTOR}.grad_clip", f"Add `{ACTOR}.optim.clip_grad={clip}`."))
    return problems


def _ignored(config: DictConfig, key: str, fix: str) -> str:
    return f"verl would ignore {key}={get(config, key)}. {fix}"


def _set_keys(section: DictConfig, prefix: str) -> dict[str, Any]:
    return {key: value for key, value in flatten(OmegaConf.to_container(section), prefix).items() if value is not None}


def _moved_reward_keys(config: DictConfig, typed: Collection[str]) -> dict[str, Any]:
    """Return the keys under `reward` that the old top-level ones stand for.

    verl has a function that moves its old keys under `reward`, but its main command does not call it.
    """
    if not any(_set_keys(config[name], name) for name in OLD_REWARD_SECTIONS):
        return {}
    from verl.experimental.reward_loop import migrate_legacy_reward_impl

    meant = _set_keys(migrate_legacy_reward_impl(copy.deepcopy(config)).reward, "reward")
    now = _set_keys(config.reward, "reward")
    return {key: value for key, value in meant.items() if now.get(key) != value and key not in typed}


def with_reward_keys_moved(config: DictConfig, typed: Collection[str]) -> DictConfig:
    moved = copy.deepcopy(config)
    for key, value in _moved_reward_keys(config, typed).items():
        OmegaConf.update(moved, key, value, force_add=True)
    return moved


def _old_reward_keys(config: DictConfig, typed: Collection[str]) -> Iterator[str]:
    if moved := _moved_reward_keys(config, typed):
        sections = " and ".join(f"{name}.*" for name in OLD_REWARD_SECTIONS if _set_keys(config[name], name))
        yield f"verl would ignore the top-level {sections}. Add {paste(config, moved)}."


def _reward_preset(config: DictConfig) -> Iterator[str]:
    if config.reward.preset and (function := config.reward.custom_reward_function.path):
        yield _ignored(config, "reward.preset", f"The reward function in {function} wins. Add `reward.preset=null`.")


def _copies_of_model_keys(config: DictConfig, typed: Collection[str]) -> Iterator[str]:
    """Refuse the actor's and the reference's copies of a `model` key, since the engines read only the original."""
    for name in ("actor.use_remove_padding", "ref.use_remove_padding", "actor.use_fused_kernels"):
        key, read = f"actor_rollout_ref.{name}", f"{MODEL}.{name.partition('.')[2]}"
        if key in typed and get(config, key) != get(config, read):
            yield _ignored(config, key, f"Add {paste(config, {read: get(config, key)})}.")


def _data(config: DictConfig) -> Iterator[str]:
    data, limit = config.data, config.actor_rollout_ref.rollout.prompt_length
    if data.reward_fn_key != "data_source":
        yield _ignored(config, "data.reward_fn_key", "Name the column data_source.")
    if data.filter_overlong_prompts and limit < data.max_prompt_length and data.truncation not in CUT_PARTS:
        yield (
            f"verl keeps prompts of up to data.max_prompt_length={data.max_prompt_length} tokens, and then stops at "
            f"one over {ROLLOUT}.prompt_length={limit}. Set only the first."
        )


def _sampling(config: DictConfig, typed: Collection[str]) -> Iterator[str]:
    rollout = config.actor_rollout_ref.rollout
    if not rollout.do_sample:
        yield _ignored(config, f"{ROLLOUT}.do_sample", f"Training always samples. Add `{ROLLOUT}.do_sample=true`.")
    if rollout.get("repetition_penalty", 1) != 1:
        yield _ignored(config, f"{ROLLOUT}.repetition_penalty", "It always sends 1; remove it.")
    key, validation = f"{ROLLOUT}.val_kwargs.do_sample", rollout.val_kwargs
    if (validation.do_sample or key in typed) and validation.do_sample != bool(validation.temperature):
        fix = f"Validation samples if {ROLLOUT}.val_kwargs.temperature is above 0, and it is {validation.temperature}."
        yield _ignored(config, key, f"{fix} Change that, or add {paste(config, {key: not validation.do_sample})}.")


def _lora(config: DictConfig, typed: Collection[str]) -> Iterator[str]:
    strategy = get(config, f"{ACTOR}.strategy")
    if strategy not in (*FSDP, "megatron"):
        return
    for pair in LORA_KEYS:
        read, other = (f"{MODEL}.{key}" for key in (pair if strategy in FSDP else reversed(pair)))
        chosen = other in typed if "alpha" in other else get(config, other)
        if chosen and get(config, other) != get(config, read):
            yield _ignored(config, other, f"On {strategy}, add {paste(config, {read: get(config, other)})}.")
    for name, default in MEGATRON_LORA.items():
        if strategy in FSDP and get(config, key := f"{MODEL}.lora.{name}") != default:
            yield _ignored(config, key, f"Only its Megatron engine reads that. Add {paste(config, {key: default})}.")
    if strategy in FSDP and get(config, f"{MODEL}.lora_adapter_path") and not get(config, f"{MODEL}.lora_rank"):
        yield _ignored(config, f"{MODEL}.lora_adapter_path", f"Also set {MODEL}.lora_rank to the adapter's rank.")
    if strategy == "megatron" and f"{MODEL}.target_modules" in typed:
        yield _ignored(config, f"{MODEL}.target_modules", f"On megatron, set {MODEL}.lora.target_modules.")


def _megatron(config: DictConfig, typed: Collection[str]) -> Iterator[str]:
    actor, engine = config.actor_rollout_ref.actor, config.actor_rollout_ref.actor.megatron
    if actor.optim._target_.startswith("verl."):  # the megatron machine's own class passes them on
        sent = actor.optim.override_optimizer_config or {}
        if list(actor.optim.betas) not in ([0.9, 0.999], [sent.get("adam_beta1", 0.9), sent.get("adam_beta2", 0.999)]):
            fix = f"Set adam_beta1 and adam_beta2 in {ACTOR}.optim.override_optimizer_config."
            yield _ignored(config, f"{ACTOR}.optim.betas", fix)
    key = f"{ACTOR}.megatron.use_remove_padding"
    if (key in typed or not get(config, key)) and get(config, key) != get(config, f"{MODEL}.use_remove_padding"):
        yield _ignored(config, key, f"Add {paste(config, {f'{MODEL}.use_remove_padding': get(config, key)})}.")
    key = f"{MODEL}.enable_gradient_checkpointing"
    if key in typed and get(config, key) != bool(engine.override_transformer_config.get("recompute_granularity")):
        fix = f"On megatron, use the recompute_* keys of {ACTOR}.megatron.override_transformer_config."
        yield _ignored(config, key, fix)
    for size in (TENSOR, PIPELINE, VIRTUAL, CONTEXT, EXPERT, EXPERT_TENSOR):
        key = size.replace(ACTOR, "actor_rollout_ref.ref")
        if (actor.use_kl_loss or uses_ref_settings(config)) and get(config, key) != get(config, size):
            yield (
                f"{key}={get(config, key)} differs from the actor's {get(config, size)}, but the two models share "
                "one set of process groups. Remove it."
            )
