"""Settings under which a rollout or training engine would fail in mid-run, or give wrong log-probs."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig

from grpo_plugins.api.draws import Prompt
from grpo_plugins.core.gpu_pools import trainer_mode
from grpo_plugins.core.method import Method
from grpo_plugins.hosts.verl.checks.advice import paste, skippable
from grpo_plugins.hosts.verl.checks.conflicts import corrects_for_sampler
from grpo_plugins.hosts.verl.checks.sizes import rollouts_per_step
from grpo_plugins.hosts.verl.learner.fused_kernels import wrong_log_probs
from grpo_plugins.hosts.verl.learner.lean.delta_net import CONVOLUTION, DELTA_RULE, installed_kernel
from grpo_plugins.hosts.verl.settings import ACTOR, FSDP, MODEL, ROLLOUT, attention_of, get, sequence_ranks, uses_lora

VLLM_TEMPERATURES = (0.01, 2.0)
"""The range of temperatures that vLLM takes. It silently raises a lower one, and rejects a higher one."""
VLLM_LORA_RANK = 512
SGLANG_DETERMINISM = f"{ROLLOUT}.engine_kwargs.sglang.enable_deterministic_inference"
RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}


def engine_problems(config: DictConfig, method: Method) -> list[str]:
    problems = [*_training(config), *ulysses_attention(config), *unsent_adapter(config)]
    problems += _server_places(config, method)
    if get(config, f"{ROLLOUT}.name") == "vllm":
        problems += [*vllm_temperature(config, method), *vllm_lora_rank(config), *vllm_logprobs(config, method)]
    if get(config, f"{ROLLOUT}.name") == "sglang":
        problems += [*sglang_seeds(config), *sglang_logprobs(config, method), *sglang_hybrid_replicas(config)]
    return problems


def unsent_adapter(config: DictConfig) -> Iterator[str]:
    """Refuse a LoRA adapter that the rollout would never get.

    verl sends an adapter only to a rollout on the learner's own GPUs. Other backends get the base weights.
    """
    backend, merge = get(config, f"{ROLLOUT}.checkpoint_engine.backend"), f"{MODEL}.lora.merge"
    if trainer_mode(config) == "separate_async" and uses_lora(config) and not get(config, merge):
        yield (
            f"Under separate_async, verl's {backend} backend does not send a LoRA adapter, so the rollout would sample "
            f"from the initial model for the whole run. Add `{merge}=true`."
        )


def _server_places(config: DictConfig, method: Method) -> Iterator[str]:
    """Refuse a server with too few places for requests.

    Requests that wait out an update hold the server's places. If they hold all, it is never woken.
    """
    key, trainer = f"{ROLLOUT}.ray_actor_max_concurrency", method.config.trainer
    if trainer == "sync":
        return
    batches = math.ceil(get(config, f"trainer.v1.{trainer}.num_warmup_batches")) + 1
    if get(config, key) <= (in_flight := batches * rollouts_per_step(config, method)):
        yield (
            f"{trainer} keeps up to {in_flight} requests in flight, and hangs if they fill a server's "
            f"{get(config, key)} places. Add `{key}={2 * in_flight}`."
        )


def mixed_engines(config: DictConfig) -> Iterator[str]:
    actor = config.actor_rollout_ref.actor
    if (actor.strategy == "megatron") != ("megatron" in actor):
        yield (
            f"{ACTOR}.strategy={actor.strategy} does not go with model_engine={config.model_engine}. "
            "Choose the engine with +machine=fsdp or +machine=megatron alone."
        )


@skippable
def vllm_temperature(config: DictConfig, method: Method) -> Iterator[str]:
    lowest, highest = VLLM_TEMPERATURES
    temperatures = [("grpo.samplers", value) for value in _sampler_temperatures(config, method)]
    for key in (f"{ROLLOUT}.temperature", f"{ROLLOUT}.val_kwargs.temperature"):
        temperatures.append((key, get(config, key)))
    for key, value in temperatures:
        if value != 0 and not lowest <= value <= highest:
            yield f"{key}: vLLM samples at temperatures from {lowest:g} to {highest:g}, not at {value}."


def _sampler_temperatures(config: DictConfig, method: Method) -> list[float]:
    """Return the first round's temperatures for a made-up prompt.

    Samplers that read a column cannot be asked without data.
    """
    asked = [part.name for part in method.parts.draw_samplers if part.traits.temperatures and not part.traits.columns]
    samplers = Method.from_config({"samplers": asked, "options": method.config.options})
    draws = samplers.draws(Prompt([{"role": "user", "content": "?"}], get(config, f"{ROLLOUT}.n")), step=1)
    return sorted({draw.temperature for draw in draws if draw.temperature is not None})


@skippable
def vllm_lora_rank(config: DictConfig) -> Iterator[str]:
    rank = max(get(config, f"{MODEL}.lora_rank"), get(config, f"{MODEL}.lora.rank"))
    if rank > VLLM_LORA_RANK and not get(config, f"{MODEL}.lora.merge"):
        yield f"vLLM takes LoRA adapters up to rank {VLLM_LORA_RANK}, not {rank}. Add `{MODEL}.lora.merge=true`."


@skippable
def vllm_logprobs(config: DictConfig, method: Method) -> Iterator[str]:
    for key in (f"{ROLLOUT}.logprobs_mode", f"{ROLLOUT}.engine_kwargs.vllm.logprobs_mode"):
        if corrects_for_sampler(config, method) and get(config, key) not in (None, "processed_logprobs"):
            yield f"Correcting for the sampler needs the log-probs that it drew from. Add `{key}=processed_logprobs`."


@skippable
def sglang_seeds(config: DictConfig) -> Iterator[str]:
    key = SGLANG_DETERMINISM
    deterministic, seeded = get(config, key), get(config, f"{ROLLOUT}.full_determinism")
    if seeded and not deterministic:
        yield f"SGLang ignores the seeds of {ROLLOUT}.full_determinism unless you add `++{key}=true`."
    if deterministic and not seeded:
        yield (
            f"Under {key}, SGLang gives every request without a seed the same one, so a group's responses are equal. "
            f"Add `{ROLLOUT}.full_determinism=true`, which sends a seed with each."
        )


@skippable
def sglang_hybrid_replicas(config: DictConfig) -> Iterator[str]:
    """Refuse a switch of replicas that would hang a step.

    A replica that goes back to training should reject late requests. SGLang holds them until the next step.
    """
    switch, sampler = "trainer.v1.separate_async.hybrid_rollout.enable_switch", config.trainer.v1.sampler
    lends = get(config, switch) and get(config, "actor_rollout_ref.hybrid_engine")
    waits = sampler.max_off_policy_strategy == "wait" and sampler.max_off_policy_threshold is not None
    if trainer_mode(config) == "separate_async" and lends and waits:
        yield (
            f"Under {switch}, a paused SGLang replica holds the requests that reach it late, and a step would wait for "
            f"them for good. Add `{switch}=false`, or `trainer.v1.sampler.max_off_policy_threshold=null`."
        )


@skippable
def sglang_logprobs(config: DictConfig, method: Method) -> Iterator[str]:
    if not corrects_for_sampler(config, method):
        return
    needs = "Correcting for the sampler needs the log-probs that it drew from"
    if get(config, f"{ROLLOUT}.top_p") < 1 or get(config, f"{ROLLOUT}.top_k") > 0:
        no_filters = paste(config, {f"{ROLLOUT}.top_p": 1.0, f"{ROLLOUT}.top_k": -1})
        yield f"{needs}, and SGLang reports those from before top-p and top-k. Use vLLM, or add {no_filters}."
    variable = "SGLANG_RETURN_ORIGINAL_LOGPROB"
    value = get(config, f"ray_kwargs.ray_init.runtime_env.env_vars.{variable}") or os.getenv(variable)
    if str(value).lower() in ("1", "true"):
        yield f"{needs}, and under {variable} SGLang reports those from before the temperature. Unset it."


def _training(config: DictConfig) -> Iterator[str]:
    if get(config, f"{ROLLOUT}.log_prob_use_dynamic_bsz") != get(config, f"{ACTOR}.use_dynamic_bsz"):
        yield f"verl needs {ROLLOUT}.log_prob_use_dynamic_bsz to equal {ACTOR}.use_dynamic_bsz. Remove the first."
    if get(config, f"{ACTOR}.megatron.dynamic_context_parallel"):
        yield f"{ACTOR}.megatron.dynamic_context_parallel is not supported by recipes. Use context_parallel_size."
    per_token = get(config, f"{ACTOR}.megatron.override_transformer_config.calculate_per_token_loss")
    if per_token and not get(config, f"{MODEL}.use_remove_padding"):
        yield f"calculate_per_token_loss needs `{MODEL}.use_remove_padding=true`."


@skippable
def ulysses_attention(config: DictConfig) -> Iterator[str]:
    split = any(sequence_ranks(config, role) > 1 for role in ("actor", "ref"))
    if split and get(config, f"{ACTOR}.strategy") in FSDP and "flash_attention" not in attention_of(config):
        yield (
            f"ulysses_sequence_parallel_size needs flash attention: under attn_implementation={attention_of(config)}, "
            "each rank would attend to its own slice alone."
        )


@skippable
def architecture(config: DictConfig, model: Mapping[str, Any]) -> Iterator[str]:
    """Refuse a model that these settings would run wrongly.

    `model` is the language model's Hugging Face config as a dict.
    """
    if model.get("model_type") == "gemma2" and get(config, f"{ACTOR}.strategy") == "megatron":
        yield (
            "Gemma-2 is not supported on Megatron: Megatron-Bridge's attention for it takes no packed sequences, and "
            f"reads a mask the other way round from verl. Use +machine=fsdp, or another {MODEL}.path."
        )
    packed = get(config, f"{ACTOR}.strategy") in FSDP and get(config, f"{MODEL}.use_remove_padding")
    if "grpo" not in config:
        yield from _faults_that_a_recipe_mends(config, model, packed)
    if packed and _runs_on_across_packed_rows(model):
        yield (
            "The model has recurrent layers, and verl does not tell them where one packed row ends, so each row's "
            f"log-probs would depend on the rows before it. Add `{MODEL}.use_remove_padding=false`."
        )


def _faults_that_a_recipe_mends(config: DictConfig, model: Mapping[str, Any], packed: bool) -> Iterator[str]:
    """Refuse what verl's own workers get wrong, since a drop-in name runs on them."""
    if get(config, f"{MODEL}.use_fused_kernels") and (why := next(wrong_log_probs(config, model), None)):
        yield f"verl's fused kernels give wrong log-probs: {why}. Add `{MODEL}.use_fused_kernels=false`."
    is_qwen3_5 = str(model.get("model_type")).startswith("qwen3_5")
    if packed and is_qwen3_5 and not (installed_kernel(*CONVOLUTION) and installed_kernel(*DELTA_RULE)):
        yield (
            "Unless causal-conv1d and flash-linear-attention both import, which here they do not, verl lets Qwen3.5's "
            f"packed rows run into each other. Install both, use a recipe, or add `{MODEL}.use_remove_padding=false`."
        )


def _runs_on_across_packed_rows(model: Mapping[str, Any]) -> bool:
    layers = model.get("layer_types") or model.get("layers_block_type") or ()
    # verl rewrites these layers in Qwen3.5's multimodal classes alone. There, the text's config names no class.
    rewritten = str(model.get("model_type")).startswith("qwen3_5") and not model.get("architectures")
    return not rewritten and bool(RECURRENT_LAYERS.intersection(layers) or model.get("mamba_d_state"))
