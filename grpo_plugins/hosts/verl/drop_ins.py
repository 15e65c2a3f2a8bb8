"""Our estimators and losses under their own names in verl's registries, for runs with no recipe."""

import difflib
import math
from functools import cache
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss, register_adv_est, register_policy_loss

from grpo_plugins.api.tokens import Tokens
from grpo_plugins.core.method import Method
from grpo_plugins.core.registry import Bound, Registry, installed
from grpo_plugins.core.rehearsal import rehearse
from grpo_plugins.errors import ConfigError
from grpo_plugins.hosts.verl.loss_metrics import verl_metric_names
from grpo_plugins.hosts.verl.overlap import CLIP_KEYS, DEFAULTS, LOSS_MODE, option_keys
from grpo_plugins.hosts.verl.settings import MODEL, REGISTRIES, get, verl_names

KEYS = {"estimator": "algorithm.adv_estimator", "loss": LOSS_MODE}


class DropInEstimator:
    def __init__(self, plugin_name: str) -> None:
        self.plugin_name = plugin_name

    def method(self, algorithm: Any) -> Method:
        method = _method("estimator", self.plugin_name)
        if algorithm.get("norm_adv_by_std_in_grpo", True):
            return method
        return _method("estimator", self.plugin_name, **_part(method, "estimator").traits.without_std)

    def __call__(
        self, token_level_rewards: Tensor, response_mask: Tensor, index: Any, config: Any = None, **_: Any
    ) -> tuple[Tensor, Tensor]:
        rewards, lengths = token_level_rewards.sum(1), response_mask.sum(1)
        advantages = self.method(config or {}).advantages(rewards, index, lengths)[:, None] * response_mask
        return advantages, advantages


class DropInLoss:
    def __init__(self, plugin_name: str) -> None:
        self.plugin_name = plugin_name

    def method(self, actor: Any) -> Method:
        """Build the method from verl's keys.

        verl's defaults are PPO's, and may be far from this loss's, so a key at its default is not passed on.
        """
        options = {}
        for option, key in option_keys(_part(_method("loss", self.plugin_name), "loss")).items():
            value = actor.get(key.rpartition(".")[2])
            if value is None and key in (CLIP_KEYS["low"], CLIP_KEYS["high"]):
                value = actor.get("clip_ratio")
            if value not in (DEFAULTS[key], math.inf, None):
                options[option] = value
        return _method("loss", self.plugin_name, **options)

    def __call__(
        self,
        old_log_prob: Tensor,
        log_prob: Tensor,
        advantages: Tensor,
        response_mask: Tensor,
        loss_agg_mode: str,
        config: Any,
        rollout_is_weights: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, float]]:
        tokens = Tokens(log_prob, old_log_prob, advantages, response_mask)
        losses = self.method(config).policy_term(tokens)
        if rollout_is_weights is not None:
            losses = losses * torch.where(tokens.mask, rollout_is_weights, 0.0)
        losses = torch.where(tokens.mask, losses, 0.0)
        tokens.report("ppo_kl", -tokens.log_ratio)
        count = int(tokens.mask.sum())
        # With no tokens verl would divide 0 by 0.
        loss = agg_loss(losses, tokens.mask, loss_agg_mode, **config.global_batch_info) if count else losses.sum()
        return loss, verl_metric_names({name: total.item() / max(count, 1) for name, total in tokens.reports.items()})


def _part(method: Method, kind: str) -> Bound:
    return getattr(method.parts, kind)


@cache
def _method(kind: str, name: str, **options: Any) -> Method:
    method = Method.from_config({kind: name, "options": {name: options}})
    inputs = {
        "reference": "reference log-probs",
        "teacher": "a teacher's log-probs",
        "entropy": "the entropy",
        "rollout_log_probs": "the sampler's log-probs",
    }
    needs = [f"the column {column!r}" for column in _part(method, kind).traits.columns]
    needs += [what for trait, what in inputs.items() if method.declares(trait)]
    needs += ["an episode's turns"] * bool(method.turn_readers)
    if needs:
        raise ConfigError(
            f"{name} needs {' and '.join(needs)}, which verl does not pass to a drop-in name. "
            f"Use a recipe: +recipe=grpo grpo.{'kl' if method.declares('reference') else kind}={name}"
        )
    if more := rehearse(method).needs:
        raise ConfigError(f"{more[0]}, which a drop-in name cannot. Use a recipe: +recipe=grpo grpo.{kind}={name}")
    return method


def chosen_drop_ins(config: DictConfig) -> dict[str, str]:
    """Return the names in verl's own keys that are ours, or seem meant to be, by their kind."""
    # With these, the user's own code may register an unknown name later, in a worker.
    modules = (f"{MODEL}.external_lib", "ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES")
    loads_code = any(get(config, key) for key in modules)
    chosen = {}
    for kind, key in KEYS.items():
        name, ours = str(get(config, key)), installed().names(kind)
        near = difflib.get_close_matches(name.lower(), ours, cutoff=0.65) or installed().broken
        if name not in verl_names()[kind] and (name in ours or (near and not loads_code)):
            chosen[kind] = name
    return chosen


def register() -> None:
    # Not the cached registry: a plugin that imports verl may still be half-imported here.
    plugins = Registry.discover()
    for name in plugins.names("estimator") - REGISTRIES["estimator"].keys():
        register_adv_est(name)(DropInEstimator(name))
    for name in plugins.names("loss") - REGISTRIES["loss"].keys():
        register_policy_loss(name)(DropInLoss(name))
