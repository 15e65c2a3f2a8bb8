"""Arithmetic between the GPUs, the parallel sizes, the model's shape, the lengths and the token budgets."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig

from grpo_plugins.core.method import Method
from grpo_plugins.hosts.verl.checks.advice import skippable
from grpo_plugins.hosts.verl.settings import ACTOR, EXPERT_COUNTS, FSDP, ROLLOUT, get, sequence_ranks, uses_ref_settings

MEGATRON = f"{ACTOR}.megatron"
TENSOR, PIPELINE, VIRTUAL, CONTEXT, EXPERT, EXPERT_TENSOR = (
    f"{MEGATRON}.{kind}_parallel_size"
    for kind in ("tensor_model", "pipeline_model", "virtual_pipeline_model", "context", "expert_model", "expert_tensor")
)
ROLLOUT_TENSOR = f"{ROLLOUT}.tensor_model_parallel_size"
REPLICA = (ROLLOUT_TENSOR, f"{ROLLOUT}.data_parallel_size", f"{ROLLOUT}.pipeline_model_parallel_size")
UNEVEN_PIPELINES = (
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
    "pipeline_model_parallel_layout",
)
REF = "actor_rollout_ref.ref"
# Each key, with the model that it limits.
TOKEN_BUDGETS = {
    f"{ACTOR}.ppo_max_token_len_per_gpu": "actor",
    f"{ROLLOUT}.log_prob_max_token_len_per_gpu": "actor",
    f"{REF}.log_prob_max_token_len_per_gpu": "ref",
}
SERVERS = ("vllm", "sglang")
ALL_GPUS = "trainer.nnodes x n_gpus_per_node"


def gpu_count(config: DictConfig) -> int:
    return config.trainer.nnodes * config.trainer.n_gpus_per_node


def data_parallel_ranks(config: DictConfig) -> int:
    return gpu_count(config) // (_product(config, TENSOR, PIPELINE) * sequence_ranks(config, "actor"))


def rollouts_per_step(config: DictConfig, method: Method) -> int:
    """The number of responses that a step trains on. Dynamic sampling draws more."""
    return config.data.train_batch_size * config.actor_rollout_ref.rollout.n * method.group_factor


def size_problems(config: DictConfig) -> list[str]:
    return [*rollout_ranks(config), *training_ranks(config), *_token_budgets(config)]


def _product(config: DictConfig, *keys: str) -> int:
    return math.prod(get(config, key) or 1 for key in keys)


def _must_divide(config: DictConfig, total: int, what: str, *keys: str) -> Iterator[str]:
    if total % _product(config, *keys):
        sizes = " x ".join(f"{key}={get(config, key)}" for key in keys if _product(config, key) > 1)
        yield f"{sizes} must divide {what} ({total})."


@skippable
def rollout_ranks(config: DictConfig) -> Iterator[str]:
    separate = config.grpo.trainer == "separate_async"
    pools = [ROLLOUT] if separate else []
    lends_gpus = not separate or config.trainer.v1.separate_async.hybrid_rollout.enable_switch
    if config.actor_rollout_ref.hybrid_engine and lends_gpus:
        pools.append("trainer")
    replica = _product(config, *REPLICA)
    for pool in pools:
        nodes, each = get(config, f"{pool}.nnodes"), get(config, f"{pool}.n_gpus_per_node")
        if replica <= each:
            yield from _must_divide(config, each, f"{pool}.n_gpus_per_node", *REPLICA)
        elif replica % each:
            yield f"A rollout replica of {replica} GPUs must be whole nodes of {pool}.n_gpus_per_node={each}."
        else:
            yield from _must_divide(config, nodes * each, f"{pool}.nnodes x n_gpus_per_node", *REPLICA)


def _roles(config: DictConfig) -> list[str]:
    return ["actor", "ref"] if uses_ref_settings(config) else ["actor"]


@skippable
def training_ranks(config: DictConfig) -> Iterator[str]:
    gpus, strategy = gpu_count(config), get(config, f"{ACTOR}.strategy")
    if strategy == "megatron":
        yield from _must_divide(config, gpus, ALL_GPUS, TENSOR, PIPELINE, CONTEXT)
        if get(config, EXPERT_TENSOR) or get(config, EXPERT) > 1:
            expert_tensor = EXPERT_TENSOR if get(config, EXPERT_TENSOR) else TENSOR
            yield from _must_divide(config, gpus, ALL_GPUS, EXPERT, expert_tensor, PIPELINE)
    elif strategy in FSDP:
        for role in _roles(config):
            if gpus % (size := sequence_ranks(config, role)):
                yield f"The {role}'s ulysses_sequence_parallel_size={size} must divide {ALL_GPUS} ({gpus})."
            key = f"actor_rollout_ref.{role}.fsdp_config.fsdp_size"
            if 1 < _product(config, key) < gpus:
                yield from _must_divide(config, gpus, ALL_GPUS, key)


def _longest(config: DictConfig) -> tuple[int, str]:
    prompt, response = (get(config, f"{ROLLOUT}.{part}_length") for part in ("prompt", "response"))
    return prompt + response, f"a prompt of {prompt} tokens with a response of {response}"


def _token_budgets(config: DictConfig) -> Iterator[str]:
    if not get(config, f"{ACTOR}.use_dynamic_bsz"):
        return
    longest, what = _longest(config)
    for key, role in TOKEN_BUDGETS.items():
        if role == "ref" and not ("ref" in _roles(config) and get(config, f"{REF}.log_prob_use_dynamic_bsz")):
            return
        if get(config, key) < (least := math.ceil(longest / sequence_ranks(config, role))):
            yield f"{key}={get(config, key)} cannot hold {what}. Add `{key}={least}`, or more."
            return  # the later keys follow the first by default


@skippable
def megatron_warm_up(config: DictConfig, steps: int) -> Iterator[str]:
    warm_up, length = get(config, f"{ACTOR}.optim.lr_warmup_steps"), get(config, f"{ACTOR}.optim.lr_decay_steps")
    if get(config, f"{ACTOR}.strategy") == "megatron" and warm_up and warm_up >= (length or steps):
        yield f"Megatron needs {ACTOR}.optim.lr_warmup_steps={warm_up} to be below the length of the schedule."


def shape_problems(config: DictConfig, model: Mapping[str, Any]) -> list[str]:
    """Refuse sizes that do not fit the model. `model` is the language model's Hugging Face config as a dict."""
    return model_split(config, model) + context_length(config, model)


@skippable
def model_split(config: DictConfig, model: Mapping[str, Any]) -> Iterator[str]:
    splits = {TENSOR: _product(config, TENSOR)}
    if get(config, f"{ROLLOUT}.name") in SERVERS:
        splits[ROLLOUT_TENSOR] = get(config, ROLLOUT_TENSOR)
    if heads := model.get("num_attention_heads"):
        shared = model.get("num_key_value_heads") or heads
        for key, size in splits.items():
            if heads % size or (shared % size and size % shared):
                yield f"The model's {heads} attention heads ({shared} for keys) cannot be split by {key}={size}."

    uneven = any(get(config, f"{MEGATRON}.override_transformer_config.{name}") for name in UNEVEN_PIPELINES)
    if not uneven:
        yield from _must_divide(config, model.get("num_hidden_layers") or 0, "the model's layers", PIPELINE, VIRTUAL)
    experts = next((model[name] for name in EXPERT_COUNTS if isinstance(model.get(name), int)), 1)
    yield from _must_divide(config, experts, "the model's experts", EXPERT)

    # Megatron-Bridge pads neither of these.
    yield from _must_divide(config, model.get("vocab_size") or 0, "the model's vocabulary", TENSOR)
    width = model.get("moe_intermediate_size") or model.get("intermediate_size")
    by = EXPERT_TENSOR if experts > 1 and get(config, EXPERT_TENSOR) else TENSOR
    if isinstance(width, int):
        yield from _must_divide(config, width, "the width of the model's feed-forward layers", by)


@skippable
def context_length(config: DictConfig, model: Mapping[str, Any]) -> Iterator[str]:
    (longest, what), key = _longest(config), f"{ROLLOUT}.max_model_len"
    if get(config, f"{ROLLOUT}.name") in SERVERS and (context := model.get("max_position_embeddings")):
        if longest > context:
            yield (
                f"The model's context of {context} tokens cannot hold {what}, so responses would be cut short. "
                "Lower data.max_prompt_length or data.max_response_length."
            )
        elif not longest <= (get(config, key) or context) <= context:
            yield f"{key}={get(config, key)} must be between {longest}, for {what}, and the model's {context}."
