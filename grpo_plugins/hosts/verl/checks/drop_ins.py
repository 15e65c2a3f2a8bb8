"""Faults in a run with no recipe that uses, or misspells, one of our names."""

from collections.abc import Collection, Iterator, Mapping

from omegaconf import DictConfig

from grpo_plugins.core.registry import installed
from grpo_plugins.errors import GrpoError
from grpo_plugins.hosts.verl.checks.advice import paste
from grpo_plugins.hosts.verl.checks.conflicts import MINI_BATCH, on_policy_problems
from grpo_plugins.hosts.verl.checks.engines import SGLANG_DETERMINISM, architecture, unsent_adapter
from grpo_plugins.hosts.verl.checks.model_files import load_model_files
from grpo_plugins.hosts.verl.drop_ins import KEYS, DropInEstimator, DropInLoss, chosen_drop_ins
from grpo_plugins.hosts.verl.overlap import CLIP_KEYS, DEFAULTS, STD, option_overlaps
from grpo_plugins.hosts.verl.settings import ACTOR, CORRECTION, ROLLOUT, get, verl_names

SINGLE_OUTPUT_LOOPS = (None, "single_turn_agent", "tool_agent")


def drop_in_problems(config: DictConfig, typed: Collection[str]) -> list[str]:
    checks = {"estimator": _estimator, "loss": _loss}
    problems: list[str] = []
    chosen = chosen_drop_ins(config)
    for kind, name in chosen.items():
        try:
            installed().get(kind, name, verl_names()[kind])
            problems.extend(checks[kind](config, name, typed))
        except GrpoError as error:
            problems.append(f"{KEYS[kind]}: {error}")
    if chosen:
        problems += [*_equal_samples(config, chosen), *unsent_adapter(config), *_model(config)]
    return problems


def _model(config: DictConfig) -> list[str]:
    try:
        model = load_model_files(config)
    except GrpoError:  # it may be on the cluster's nodes alone
        return []
    return architecture(config, model.hf_config.get_text_config().to_dict())


def _equal_samples(config: DictConfig, chosen: Mapping[str, str]) -> Iterator[str]:
    """Refuse settings that would make a group's responses equal.

    Only a recipe gives each request a seed and an id of its own. The user's own agent code may do the same.
    """
    engine, agent = get(config, f"{ROLLOUT}.name"), get(config, f"{ROLLOUT}.agent")
    if engine not in ("vllm", "sglang") or agent.get("agent_loop_manager_class") or _has_own_loop(config):
        return
    keys = [f"{ROLLOUT}.full_determinism"]
    if engine == "sglang":
        keys.append(SGLANG_DETERMINISM)
    if switched_on := [key for key in keys if get(config, key)]:
        recipe = " ".join(f"grpo.{kind}={name}" for kind, name in chosen.items())
        yield (
            f"Under {switched_on[0]} and with no recipe, {engine} gets one seed or id for all requests, so a group "
            f"cannot have different responses. Add {paste(config, dict.fromkeys(switched_on, False))}, or use a "
            f"recipe, which seeds each request: +recipe=grpo {recipe}"
        )


def _has_own_loop(config: DictConfig) -> bool:
    agent = get(config, f"{ROLLOUT}.agent")
    return bool(agent.agent_loop_config_path) or agent.default_agent_loop not in SINGLE_OUTPUT_LOOPS


def _estimator(config: DictConfig, name: str, typed: Collection[str]) -> Iterator[str]:
    estimator = DropInEstimator(name).method(config.algorithm).parts.estimator
    assert estimator is not None
    if STD in typed and get(config, STD) != (estimator.traits.divides_by_std is not False):
        yield f"{STD}={get(config, STD)} has no effect on {name}. Remove it, or use zscore."
    if _has_own_loop(config):
        yield (
            f"A custom agent loop may return several outputs per episode, and the drop-in {name} would count each as "
            f"a sample. Use a recipe: +recipe=grpo grpo.estimator={name}"
        )


def _loss(config: DictConfig, name: str, typed: Collection[str]) -> Iterator[str]:
    actor = config.actor_rollout_ref.actor
    method = DropInLoss(name).method(actor)
    recipe = f"Use a recipe: +recipe=grpo grpo.loss={name}"
    if get(config, f"{CORRECTION}.bypass_mode"):
        yield f"In bypass mode verl does not apply rollout correction to the drop-in {name}. {recipe}"
    if actor.loss_agg_mode == "seq-mean-token-sum-norm" and actor.loss_scale_factor is None:
        yield f"Set {ACTOR}.loss_scale_factor, or verl divides by each micro-batch's padded width."
    for key, agreeing, _ in option_overlaps(config, method):
        if (key in typed or get(config, key) != DEFAULTS[key]) and get(config, key) not in agreeing:
            follow = paste(config, {key: agreeing[0]})
            yield f"The drop-in {name} would not apply {key}={get(config, key)}. Add {follow}, or set it in a recipe."
    default_bounds = all(get(config, CLIP_KEYS[bound]) == DEFAULTS[CLIP_KEYS[bound]] for bound in ("low", "high"))
    if default_bounds and actor.clip_ratio != DEFAULTS[f"{ACTOR}.clip_ratio"]:
        yield f"verl overrides {ACTOR}.clip_ratio with clip_ratio_low and clip_ratio_high. Set those two."
    yield from on_policy_problems(config, method, f"Set {MINI_BATCH} below the batch size.")
