"""Decides which work can be skipped without changing the result, and says why where it cannot."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from grpo_plugins.hosts.verl.settings import ACTOR, CORRECTION, MODEL, get, replays_routing, uses_verl_kl
from grpo_plugins.method import Method

NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")
UNUSED_HEADS = ("classifier", "summary", "classif_")
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass(frozen=True)
class Savings:
    """For each saving, the reasons why it is off. It applies where there are none."""

    dead_rows: list[str]
    old_pass: list[str]

    def lines(self) -> list[str]:
        titles = {
            "skip rows with zero advantage": self.dead_rows,
            "skip old log-probs for the on-policy mini-batch": self.old_pass,
        }
        return [f"{title}: {'off (' + '; '.join(why) + ')' if why else 'on'}" for title, why in titles.items()]


def find_savings(config: DictConfig, method: Method, model: Mapping[str, Any]) -> Savings:
    """`model` is the model's Hugging Face config as a dict."""
    if not method.config.skip_dead_work:
        return Savings(["grpo.skip_dead_work=false"], ["grpo.skip_dead_work=false"])
    both = list(_batch_dependence(config, model))
    return Savings(both + list(_gradient_on_dead_rows(config, method)), both + list(_need_for_old_pass(config)))


def _batch_dependence(config: DictConfig, model: Mapping[str, Any]) -> Iterator[str]:
    """Why a row's log-probs may differ between two passes, or depend on the other rows."""
    strategy = config.actor_rollout_ref.actor.strategy
    engine = get(config, f"{ACTOR}.{strategy}.override_transformer_config")
    overrides: Any = OmegaConf.to_container(engine, resolve=True) if engine else {}
    settings = {**model, **(model.get("text_config") or {}), **overrides}
    if get(config, f"{MODEL}.lora.rank"):
        settings["lora.dropout"] = get(config, f"{MODEL}.lora.dropout")
    for name, value in settings.items():
        if NOISE.search(name) and not name.startswith(UNUSED_HEADS) and isinstance(value, int | float) and value > 0:
            yield f"the model is random in training: {name}={value}"
    if get(config, f"{MODEL}.lora_adapter_path"):
        yield "a loaded LoRA adapter may have dropout"
    if strategy not in ("fsdp", "fsdp2") and any(settings.get(name) for name in EXPERT_COUNTS):
        yield f"MoE on {strategy} may have an auxiliary loss, an expert bias or a capacity limit"
    if settings.get("fp8") or any(get(config, f"{ACTOR}.{key}qat.enable") for key in ("", "fsdp_config.", "megatron.")):
        yield "quantisation scales depend on the rows seen"


def _gradient_on_dead_rows(config: DictConfig, method: Method) -> Iterator[str]:
    parts = method.parts
    if parts.estimator is None:
        yield f"verl's estimator {method.config.estimator} does not give exact zeros"
    if parts.loss is None:
        yield f"verl's loss {method.config.loss} may have a gradient at zero advantage"
    for loss in (parts.loss, parts.kl):
        if loss and not loss.traits.zero_at_zero_advantage:
            yield f"{loss.name} " + ("is a KL term" if loss.traits.reference else "lacks zero_at_zero_advantage")
    if uses_verl_kl(config, method) and get(config, f"{ACTOR}.kl_loss_coef"):
        yield "verl's KL loss is on"
    if get(config, f"{ACTOR}.entropy_coeff"):
        yield "the entropy bonus is on"
    if get(config, f"{MODEL}.mtp.enable") and get(config, f"{MODEL}.mtp.enable_train"):
        yield "the MTP loss is on"
    if get(config, f"{CORRECTION}.rollout_is") and get(config, f"{CORRECTION}.rollout_is_batch_normalize"):
        yield "importance weights are normalised over the batch"


def _need_for_old_pass(config: DictConfig) -> Iterator[str]:
    if get(config, f"{CORRECTION}.bypass_mode"):
        yield "bypass mode has no such pass"
    elif get(config, f"{CORRECTION}.rollout_is") or get(config, f"{CORRECTION}.rollout_rs"):
        yield "rollout correction needs them before the update"
    if replays_routing(config):
        yield "router replay uses that pass"
    if config.actor_rollout_ref.actor.ppo_epochs > 1:
        yield "later epochs need them"
