"""Decides which work can be skipped without changing the result, and says why where it cannot."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from grpo_plugins.core.method import Method
from grpo_plugins.dotted import flatten
from grpo_plugins.hosts.common.savings import Saving, gradient_on_dead_rows, randomness
from grpo_plugins.hosts.verl.learner import fused_kernels
from grpo_plugins.hosts.verl.learner.lean import HEAD_ONLY_TYPES, MEGATRON_TYPES, MODEL_TYPES, REPLACEABLE_ATTENTION
from grpo_plugins.hosts.verl.settings import (
    ACTOR,
    CORRECTION,
    EXPERT_COUNTS,
    FSDP,
    MODEL,
    attention_of,
    get,
    replays_routing,
    updates_per_rollout,
    uses_verl_kl,
)

FUSED = f"{MODEL}.use_fused_kernels"
SUGGESTED_KL_ROW_SHARE = 0.25
MEGATRON_HEAD_SETTINGS = (
    *("dynamic_context_parallel", "use_megatron_fsdp", "qat.enable"),
    *(f"override_transformer_config.{name}" for name in ("defer_embedding_wgrad_compute", "use_mup", "mtp_num_layers")),
    *(f"override_transformer_config.{name}" for name in ("cuda_graph_impl", "overlap_moe_expert_parallel_comm", "fp8")),
)
"""The settings that change what Megatron's output layer computes, or how it is called."""


@dataclass(frozen=True)
class Savings:
    dead_rows: Saving
    old_pass: Saving
    lean_head: Saving
    shared_prompts: Saving
    old_pass_of_dead_rows: Saving
    """Skipping the old log-probs of dead rows. It matters only where those rows must run, as for a KL term."""
    kl_note: str | None
    fused_kernels: Saving
    """Whether verl's fused kernels may run.

    If not, the trainer must clear `use_fused_kernels` before the workers start.
    """

    def lines(self) -> list[str]:
        shown: list[object] = [self.dead_rows, self.old_pass, self.lean_head, self.shared_prompts]
        if self.kl_note:
            shown += [self.old_pass_of_dead_rows, self.kl_note]
        if not self.fused_kernels.on:
            shown.append(self.fused_kernels)
        return list(map(str, shown))


def find_savings(config: DictConfig, method: Method, model: Mapping[str, Any]) -> Savings:
    """Decide which savings are exact for this run. `model` is the model's Hugging Face config as a dict."""
    head = list(_need_for_stock_head(config, model))
    unsteady = list(_batch_dependence(config, model))
    dead_rows = unsteady + list(_gradient_on_dead_rows(config, method))
    old_pass = unsteady + list(_need_for_old_pass(config))
    sharing = head or unsteady + list(_need_for_stock_attention(config, model))
    dead_old_pass = unsteady + list(_need_for_old_log_probs_of_dead_rows(config, method))
    if not method.config.skip_dead_work:
        dead_rows = old_pass = dead_old_pass = sharing = head = ["grpo.skip_dead_work=false"]
    # Where our head runs, verl's never does.
    unfused = list(fused_kernels.obstacles(config, method, model)) if head and get(config, FUSED) else []
    return Savings(
        Saving("skip rows with zero advantage", dead_rows),
        Saving("skip old log-probs for the on-policy mini-batch", old_pass),
        Saving("run the LM head on response tokens only", head),
        Saving("run each shared prefix once", sharing),
        Saving("skip old log-probs for rows with zero advantage", dead_old_pass),
        _kl_note(config, method) if config.actor_rollout_ref.actor.use_kl_loss else None,
        Saving("verl's fused kernels", unfused),
    )


def _kl_note(config: DictConfig, method: Method) -> str:
    """Say how much work `kl_row_share` saves, or would save. A backward pass counts as two forward passes."""
    share = method.config.kl_row_share if method.config.kl_row_share < 1 else SUGGESTED_KL_ROW_SHARE
    dead_row = 1 + 3 * config.actor_rollout_ref.actor.ppo_epochs  # the reference model's pass, and the updates
    live_row = dead_row + 1 - 1 / updates_per_rollout(config)
    saved = (1 - share) * dead_row / (dead_row + live_row)
    verb = "saves" if share == method.config.kl_row_share else "would save"
    return f"grpo.kl_row_share={share:g} {verb} about {saved:.0%} of the learner's work if half the groups tie"


def _need_for_old_log_probs_of_dead_rows(config: DictConfig, method: Method) -> Iterator[str]:
    estimator, loss, kl = method.parts.estimator, method.parts.loss, method.parts.kl
    if not (estimator and loss and loss.traits.zero_at_zero_advantage):
        yield "the policy loss may have a gradient there"
    if kl and not kl.traits.ignores_old_policy:
        yield f"{kl.name} may read them"
    yield from _need_for_every_old_log_prob(config)


def _batch_dependence(config: DictConfig, model: Mapping[str, Any]) -> Iterator[str]:
    """Why a row's log-probs may differ between two passes, or depend on the other rows."""
    strategy = config.actor_rollout_ref.actor.strategy
    engine = get(config, f"{ACTOR}.{strategy}.override_transformer_config")
    overrides: Any = OmegaConf.to_container(engine, resolve=True) if engine else {}
    settings = {**model, **(model.get("text_config") or {}), **overrides}
    if get(config, f"{MODEL}.lora.rank"):
        settings["lora.dropout"] = get(config, f"{MODEL}.lora.dropout")
    yield from randomness(settings)
    if get(config, f"{MODEL}.lora_adapter_path"):
        yield "a loaded LoRA adapter may have dropout"
    if strategy not in FSDP and any(settings.get(name) for name in EXPERT_COUNTS):
        yield f"MoE on {strategy} may have an auxiliary loss, an expert bias or a capacity limit"
    if settings.get("fp8") or settings.get("fp4") or get(config, f"{ACTOR}.megatron.qat.enable"):
        yield "quantisation scales depend on the rows seen"
    if kind := _length_dependent_rope(config, settings):
        yield f"{kind} RoPE takes its frequencies from the longest row of a micro-batch"


def _length_dependent_rope(config: DictConfig, settings: Mapping[str, Any]) -> str | None:
    # Some models have a section for each type of layer.
    rope = flatten(settings.get("rope_parameters") or settings.get("rope_scaling") or {}, "rope")
    kinds = {kind for key, kind in rope.items() if key.endswith((".rope_type", ".type"))}
    if "dynamic" in kinds and _longest_row(config) > (settings.get("max_position_embeddings") or 0):
        return "dynamic"
    return "longrope" if "longrope" in kinds else None


def _gradient_on_dead_rows(config: DictConfig, method: Method) -> Iterator[str]:
    parts = method.parts
    if parts.estimator is None:
        yield f"verl's estimator {method.config.estimator} does not give exact zeros"
    if parts.loss is None:
        yield f"verl's loss {method.config.loss} may have a gradient at zero advantage"
    yield from gradient_on_dead_rows(method)
    if uses_verl_kl(config, method) and get(config, f"{ACTOR}.kl_loss_coef"):
        yield "verl's KL loss is on"
    if get(config, f"{ACTOR}.entropy_coeff"):
        yield "the entropy bonus is on"
    if get(config, f"{MODEL}.mtp.enable") and get(config, f"{MODEL}.mtp.enable_train"):
        yield "the MTP loss is on"
    if get(config, f"{CORRECTION}.rollout_is") and get(config, f"{CORRECTION}.rollout_is_batch_normalize"):
        yield "importance weights are normalised over the batch"


def _need_for_every_old_log_prob(config: DictConfig) -> Iterator[str]:
    if get(config, f"{CORRECTION}.bypass_mode"):
        yield "bypass mode has no such pass"
    elif get(config, f"{CORRECTION}.rollout_is") or get(config, f"{CORRECTION}.rollout_rs"):
        yield "rollout correction needs them before the update"
    if replays_routing(config):
        yield "router replay uses that pass"


def _need_for_old_pass(config: DictConfig) -> Iterator[str]:
    yield from _need_for_every_old_log_prob(config)
    if config.actor_rollout_ref.actor.ppo_epochs > 1:
        yield "later epochs need them"


def _need_for_stock_head(config: DictConfig, model: Mapping[str, Any]) -> Iterator[str]:
    engines = {config.actor_rollout_ref[role].strategy for role in ("actor", "ref")}
    on_megatron = engines == {"megatron"}
    if not (on_megatron or engines.issubset(FSDP)):
        yield "it needs the FSDP or the Megatron engine"
        return
    if model.get("model_type") not in (MEGATRON_TYPES if on_megatron else MODEL_TYPES):
        yield f"it is not built for the model type {model.get('model_type')}"
    if model.get("auto_map") and get(config, f"{MODEL}.trust_remote_code"):
        yield "the model brings its own code"
    if not get(config, f"{MODEL}.use_remove_padding"):
        yield "it needs use_remove_padding"
    yield from _need_for_megatrons_head(config) if on_megatron else _need_for_verls_packing(config)
    if fused_kernels.lora_may_adapt_head(config):
        yield "LoRA may adapt the head"
    yield from fused_kernels.need_for_whole_logits(config)


def _need_for_verls_packing(config: DictConfig) -> Iterator[str]:
    sections = [f"actor_rollout_ref.{role}{part}" for role in ("actor", "ref") for part in ("", ".fsdp_config")]
    for prefix in sections:
        if get(config, f"{prefix}.ulysses_sequence_parallel_size") > 1 or get(config, f"{prefix}.pad_to_length"):
            yield "sequence parallelism and pad_to_length need verl's own packing"
            return


def _need_for_megatrons_head(config: DictConfig) -> Iterator[str]:
    keys = [f"{MODEL}.mtp.enable", f"{MODEL}.use_liger"]
    keys += [
        f"actor_rollout_ref.{role}.megatron.{name}" for role in ("actor", "ref") for name in MEGATRON_HEAD_SETTINGS
    ]
    return (f"{key} needs Megatron's own" for key in keys if get(config, key) not in (None, False, "none"))


def _need_for_stock_attention(config: DictConfig, model: Mapping[str, Any]) -> Iterator[str]:
    if config.actor_rollout_ref.actor.strategy not in FSDP:
        yield "it needs the FSDP engine"
        return
    if (attention := attention_of(config)) not in REPLACEABLE_ATTENTION:
        yield f"it would replace attn_implementation={attention}"
    if model.get("model_type") in HEAD_ONLY_TYPES:
        yield "the model has images or recurrent layers"
    if model.get("attn_logit_softcapping"):
        yield "the model caps its attention scores"
    if 0 < (model.get("sliding_window") or 0) < _longest_row(config):
        yield "a row may be longer than the model's sliding window"
    if get(config, f"{ACTOR}.fsdp_config.full_determinism"):
        yield "our attention kernel's backward pass is not deterministic, as full_determinism asks"


def _longest_row(config: DictConfig) -> int:
    rollout = config.actor_rollout_ref.rollout
    return rollout.prompt_length + rollout.response_length
