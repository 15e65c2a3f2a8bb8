"""Where verl's fused LM head, which is on by default, would fail or give wrong log-probs.

It multiplies the hidden states by the head's weight, divides by one temperature, and does nothing else.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig

from grpo_plugins.core.method import Method
from grpo_plugins.hosts.verl.settings import MODEL, get

LOGIT_CHANGES = {
    **dict.fromkeys(("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")),
    **dict.fromkeys(("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier"), 1),
    "lm_head_bias": False,
}
"""What a model's config may ask of its logits after that product, with the value that does nothing."""
TYPES_WITH_HEAD_BIAS = ("phi", "gptj", "codegen")


def obstacles(config: DictConfig, method: Method, model: Mapping[str, Any]) -> Iterator[str]:
    """Yield the reasons not to use the fused head. `model` is the model's Hugging Face config as a dict."""
    yield from wrong_log_probs(config, model)
    yield from need_for_whole_logits(config)
    if method.declares("own_temperature"):
        yield "they take one temperature for all rows"
    if config.trainer.device.startswith("cpu") and get(config, f"{MODEL}.fused_kernel_options.impl_backend") != "torch":
        yield "they need a GPU"


def wrong_log_probs(config: DictConfig, model: Mapping[str, Any]) -> Iterator[str]:
    settings = {**model, **(model.get("text_config") or {})}
    for name, neutral in LOGIT_CHANGES.items():
        if settings.get(name) not in (None, neutral):
            yield f"they leave out the model's {name}"
    if settings.get("model_type") in TYPES_WITH_HEAD_BIAS:
        yield "they leave out the bias of the model's head"
    if lora_may_adapt_head(config):
        yield "they would leave out a LoRA adapter on the head"


def need_for_whole_logits(config: DictConfig) -> Iterator[str]:
    if config.actor_rollout_ref.actor.get("calculate_sum_pi_squared"):
        yield "calculate_sum_pi_squared needs verl's plain head"
    if any(get(config, f"actor_rollout_ref.{role}.fsdp_config.batch_invariant") for role in ("actor", "ref")):
        yield "batch_invariant needs verl's plain head"


def lora_may_adapt_head(config: DictConfig) -> bool:
    if get(config, f"{MODEL}.lora_adapter_path"):
        return True
    if get(config, f"{MODEL}.lora.rank") and "output_layer" in (get(config, f"{MODEL}.lora.target_modules") or ()):
        return True
    # PEFT takes a string for a regular expression, and a list for names.
    targets = (get(config, f"{MODEL}.lora_rank") and get(config, f"{MODEL}.target_modules")) or ()
    return bool(re.fullmatch(targets, "lm_head")) if isinstance(targets, str) else "lm_head" in targets
