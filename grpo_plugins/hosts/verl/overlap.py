"""verl's keys that say the same as a part of the method. A recipe replaces them, so they must agree with it."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from grpo_plugins.core.method import Method
from grpo_plugins.core.registry import Bound
from grpo_plugins.hosts.common.rules import clip_options, clip_value, k3_beta
from grpo_plugins.hosts.verl.settings import ACTOR, get

LOSS_MODE, FILTER = f"{ACTOR}.policy_loss.loss_mode", "algorithm.filter_groups"
STD = "algorithm.norm_adv_by_std_in_grpo"
CLIP_KEYS = {"low": f"{ACTOR}.clip_ratio_low", "high": f"{ACTOR}.clip_ratio_high", "dual": f"{ACTOR}.clip_ratio_c"}
GATE_KEYS = {"positive": f"{ACTOR}.tau_pos", "negative": f"{ACTOR}.tau_neg"}

# A key at verl's default was not chosen, unless it was typed.
DEFAULTS: dict[str, Any] = {
    f"{ACTOR}.clip_ratio": 0.2,
    CLIP_KEYS["low"]: 0.2,
    CLIP_KEYS["high"]: 0.2,
    CLIP_KEYS["dual"]: 3.0,
    GATE_KEYS["positive"]: 1.0,
    GATE_KEYS["negative"]: 1.05,
    LOSS_MODE: "vanilla",
    f"{ACTOR}.loss_agg_mode": "token-mean",
    f"{ACTOR}.loss_scale_factor": None,
    f"{ACTOR}.kl_loss_coef": 0.001,
    f"{ACTOR}.kl_loss_type": "low_var_kl",
    STD: True,
    f"{FILTER}.enable": False,
    f"{FILTER}.metric": "reward",
    f"{FILTER}.max_num_gen_batches": 0,
}


class Overlap(NamedTuple):
    key: str
    agreeing: list[Any]
    """The values that say what the method does, the plainest first."""
    adopt: dict[str, Any]
    """The recipe's settings under which the method would do what the key says now. Empty if there are none."""


def overlaps(config: DictConfig, method: Method) -> list[Overlap]:
    return [overlap for part in (_estimator, _loss, _kl, _filter) for overlap in part(config, method)]


def as_in_force(config: DictConfig, method: Method) -> DictConfig:
    """Return a copy of the config for people to read, in which verl's keys say what the method does."""
    shown = copy.deepcopy(config)
    for overlap in overlaps(config, method):
        OmegaConf.update(shown, overlap.key, overlap.agreeing[0])
    return shown


def _same(config: DictConfig, key: str, agreeing: list[Any], *ours: str) -> Overlap:
    """Return the overlap for a key whose value means the same in our keys."""
    return Overlap(key, agreeing, dict.fromkeys(ours, get(config, key)))


def _estimator(config: DictConfig, method: Method) -> Iterator[Overlap]:
    estimator = method.parts.estimator
    names = [method.config.estimator, "grpo"]
    if estimator:
        names.append(estimator.traits.implements or "grpo")
        other = "zscore" if get(config, STD) else "dr_grpo"
        yield Overlap(STD, [estimator.traits.divides_by_std is not False], {"grpo.estimator": other})
    yield _same(config, "algorithm.adv_estimator", names, "grpo.estimator")


def _loss(config: DictConfig, method: Method) -> Iterator[Overlap]:
    grpo, loss, mode = method.config, method.parts.loss, get(config, LOSS_MODE)
    modes = [grpo.loss]
    if loss and (usual_name := "vanilla" if loss.traits.plain_ppo else loss.traits.implements):
        modes.insert(0, usual_name)
    yield Overlap(LOSS_MODE, modes, {"grpo.loss": "ppo" if mode == "vanilla" else mode})
    yield _same(config, f"{ACTOR}.loss_agg_mode", [grpo.aggregation], "grpo.aggregation")
    divisors: list[float | None] = [None]
    if grpo.aggregation == "seq-mean-token-sum-norm":
        divisors.insert(0, grpo.length_normalizer or method.response_budget)
    yield _same(config, f"{ACTOR}.loss_scale_factor", divisors, "grpo.length_normalizer")
    if loss:  # verl's own losses read these keys themselves
        yield from option_overlaps(config, method)


def option_keys(loss: Bound) -> dict[str, str]:
    """For each option of a loss that verl has a key for, that key."""
    keys = {option: CLIP_KEYS[bound] for option, bound in loss.traits.clip_bounds.items()}
    return keys | {option: GATE_KEYS[sign] for option, sign in loss.traits.gate_temperatures.items()}


def option_overlaps(config: DictConfig, method: Method) -> Iterator[Overlap]:
    loss = method.parts.loss
    assert loss is not None
    for bound, key in CLIP_KEYS.items():
        yield clip_overlap(config, method, key, bound)
    for option, key in option_keys(loss).items():
        if key in GATE_KEYS.values():
            yield _same(config, key, [loss.options[option]], f"grpo.options.{loss.name}.{option}")


def clip_overlap(config: DictConfig, method: Method, key: str, *bounds: str) -> Overlap:
    options = clip_options(method, *bounds)
    if any(value is not None for value in options.values()):
        return _same(config, key, [clip_value(method, *bounds), None], *options)
    no_bound = [math.inf, None]
    value = get(config, key)
    if bounds == ("low",) and isinstance(value, int | float) and value >= 1:  # no ratio is below 0
        no_bound.append(value)
    return _same(config, key, no_bound, *options)


def _kl(config: DictConfig, method: Method) -> Iterator[Overlap]:
    if method.declares("reference"):
        beta = k3_beta(method)
        options = [] if beta is None else [f"grpo.options.{method.config.kl}.beta"]
        yield Overlap(f"{ACTOR}.use_kl_loss", [True], {"grpo.kl": None} if method.parts.kl else {})
        yield _same(config, f"{ACTOR}.kl_loss_coef", [beta], *options)
        yield Overlap(f"{ACTOR}.kl_loss_type", ["low_var_kl", "k3"], {})


def _filter(config: DictConfig, method: Method) -> Iterator[Overlap]:
    if dynamic := method.config.dynamic_sampling:
        yield Overlap(f"{FILTER}.enable", [True], {"grpo.dynamic_sampling": None})
        yield _same(config, f"{FILTER}.metric", [dynamic.metric], "grpo.dynamic_sampling.metric")
        yield _same(config, f"{FILTER}.max_num_gen_batches", [dynamic.max_rounds], "grpo.dynamic_sampling.max_rounds")
    else:
        yield Overlap(f"{FILTER}.enable", [False], {"grpo.dynamic_sampling.metric": get(config, f"{FILTER}.metric")})
