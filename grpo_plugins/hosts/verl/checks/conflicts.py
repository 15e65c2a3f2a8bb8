"""verl settings that would defeat the method, or that the method would silently override."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from grpo_plugins.api.pool import Pool
from grpo_plugins.core.method import Method
from grpo_plugins.errors import ConfigError, DataError, GrpoError
from grpo_plugins.hosts.common import rules
from grpo_plugins.hosts.verl import settings
from grpo_plugins.hosts.verl.checks.advice import paste, written
from grpo_plugins.hosts.verl.overlap import CLIP_KEYS, DEFAULTS, STD, Overlap, clip_overlap, overlaps
from grpo_plugins.hosts.verl.settings import ACTOR, CORRECTION, ROLLOUT, get

MINI_BATCH = f"{ACTOR}.ppo_mini_batch_size"
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg.enable"
# Key: the values that every recipe can work with, and why it cannot with others.
FIXED: dict[str, tuple[list[Any], str]] = {
    f"{ROLLOUT}.agent.agent_loop_manager_class": ([None, settings.MANAGER], "Ours runs grpo.samplers."),
    "trainer.v1.sampler.custom_sampler.path": ([None], "grpo.dynamic_sampling takes its place."),
    f"{ACTOR}.checkpoint.async_save": ([False, None], "verl never marks it as whole, so the run could not resume."),
    "critic.enable": ([False, None], "grpo.estimator takes the critic's place."),
    "trainer.critic_warmup": ([0], "There is no critic to warm up."),
    "skip.rollout_tq.enable": ([False, None], "Cached rollouts would bypass grpo.samplers."),
    "data.custom_dataloader": ([None], "A recipe counts, chooses and resumes prompts through verl's own loader."),
    f"{CORRECTION}.score_centering": ([False, None], "Its loss would replace grpo.loss."),
    f"{ACTOR}.policy_loss.rollout_correction.score_centering": ([False, None], "Its loss would replace grpo.loss."),
    f"{ROLLOUT}.topk_log_probs": ([0], "Only score centering reads them."),
    "algorithm.use_kl_in_reward": ([False], "A recipe has its KL in the loss, as with grpo.kl=k3."),
}
NO_CORRECTION = {"rollout_is": None, "rollout_rs": None, "bypass_mode": False, "loss_type": "ppo_clip"}
# verl's V1 trainer does not pass these what they need, or they need a critic.
UNUSABLE_ESTIMATORS = {"gae", "gdpo", "remax", "optimal_token_baseline", "tir_optimal_token_baseline"}


class Conflicts:
    """Compares verl's settings with the method.

    `typed` holds the keys that were given on the command line or in the user's recipe file.
    """

    def __init__(self, config: DictConfig, method: Method, typed: Collection[str]) -> None:
        self.config, self.method, self.typed = config, method, typed
        self.grpo = method.config

    def all(self) -> list[str]:
        checks = (self._trainer, self._overlaps, self._verls_functions, self._rewards, self._updates, self._correction)
        return [problem for check in (*checks, self._sampling) for problem in check()]

    def _add(self, key: str, value: Any) -> str:
        return f"Add {paste(self.config, {key: value})}."

    def _expect(self, key: str, allowed: list[Any], why: str) -> Iterator[str]:
        if (value := get(self.config, key)) not in allowed:
            yield f"{key}={written(value)} conflicts with the recipe. {why} {self._add(key, allowed[0])}"

    def _chosen(self, key: str) -> bool:
        return key in self.typed or key not in DEFAULTS or get(self.config, key) != DEFAULTS[key]

    def _trainer(self) -> Iterator[str]:
        if (mode := self.config.trainer.v1.trainer_mode) not in (f"grpo_{self.grpo.trainer}", "grpo_evaluation"):
            yield f"trainer.v1.trainer_mode={mode} conflicts with the recipe. Remove it and use grpo.trainer."
        if self.grpo.trainer != "sync":
            yield from self._asynchronous()
        for key, (allowed, why) in FIXED.items():
            yield from self._expect(key, allowed, why)

    def _asynchronous(self) -> Iterator[str]:
        trainer = f"grpo.trainer={self.grpo.trainer}"
        if self.method.declares("anchored"):
            yield (
                f"{trainer} trains on stale rows, and the sampler's log-probs cannot correct those that were drawn "
                "from another wording than they are scored on. Use sync, or turn the sampler's anchor off."
            )
        why = f"Under {trainer} the rows of a step depend on timing, so a run cannot be repeated."
        yield from self._expect(f"{ROLLOUT}.full_determinism", [False], why)

    def _overlaps(self) -> Iterator[str]:
        found = overlaps(self.config, self.method)
        # clip_ratio stands for whichever of the two bounds was not given.
        open_bounds = [bound for bound in ("low", "high") if not self._chosen(CLIP_KEYS[bound])]
        if self.method.parts.loss and open_bounds:
            found.append(clip_overlap(self.config, self.method, f"{ACTOR}.clip_ratio", *open_bounds))
        for overlap in found:
            if self._chosen(overlap.key) and get(self.config, overlap.key) not in overlap.agreeing:
                yield self._disagreement(overlap)

    def _disagreement(self, overlap: Overlap) -> str:
        message = f"{overlap.key}={written(get(self.config, overlap.key))} conflicts with the recipe."
        message += f" To follow the recipe, add {paste(self.config, {overlap.key: overlap.agreeing[0]})}."
        if overlap.adopt and self._can_adopt(overlap.adopt):
            message += f" To keep your setting, add {paste(self.config, overlap.adopt)}."
        return message

    def _can_adopt(self, changes: dict[str, Any]) -> bool:
        """Whether the method accepts these settings.

        Not every value of verl's is one that the method's own options take.
        """
        block = OmegaConf.create({"grpo": self.grpo.model_dump(mode="json")})
        for key, value in changes.items():
            OmegaConf.update(block, key, value, force_add=True)
        try:
            method = Method.from_config(block.grpo, host_names=settings.verl_names())
        except GrpoError:
            return False
        return method.config.estimator not in UNUSABLE_ESTIMATORS

    def _verls_functions(self) -> Iterator[str]:
        estimator, loss, aggregation = self.grpo.estimator, self.grpo.loss, "grpo.aggregation"
        if self.method.parts.estimator is None:
            if estimator in UNUSABLE_ESTIMATORS:
                yield f"grpo.estimator={estimator} needs a critic or inputs that verl's V1 trainer does not provide."
            if self.grpo.advantage_shapers:
                yield f"grpo.advantage_shapers cannot follow verl's {estimator}, whose advantages are per token."
            if estimator == "grpo_vectorized":
                yield from self._expect(STD, [True], "verl's grpo_vectorized ignores it; dr_grpo has no std.")
        if loss in ("sapo", "geo_mean"):
            yield from self._expect(aggregation, ["seq-mean-token-mean"], f"verl's {loss} takes a mean per response.")
        elif self.method.parts.loss is None and self.grpo.aggregation == "prompt-mean":
            yield f"grpo.aggregation=prompt-mean does not exist in verl, which aggregates its own loss {loss}."

    def _rewards(self) -> Iterator[str]:
        if self.grpo.dynamic_sampling:
            yield from self._expect("data.gen_batch_size", [None, 1], "grpo.dynamic_sampling draws what it lacks.")
        elif self.method.declares("chooses"):
            yield from self._expect("data.gen_batch_size", [None, 1], "A sampler chooses the prompts one by one.")
        at_once = self.grpo.dynamic_sampling or self.method.allocator or self.method.declares("chooses")
        if self.config.reward.reward_model.enable and at_once:
            why = "The method needs each reward as it is sampled, so the reward model needs its own GPUs."
            yield from self._expect("reward.reward_model.enable_resource_pool", [True], why)
        for shaper in self.method.parts.shapers:
            if shaper.traits.penalizes_overlong and get(self.config, OVERLONG):
                others = [name for name in self.grpo.shapers if name != shaper.name]
                yield (
                    f"{OVERLONG}=true would apply the penalty twice. To follow the recipe, whose own is set in "
                    f"grpo.options.{shaper.name}, add `++{OVERLONG}=false`. "
                    f"To keep your setting, add {paste(self.config, {'grpo.shapers': others})}."
                )

    def _updates(self) -> Iterator[str]:
        prompts, size = self.config.data.train_batch_size, get(self.config, MINI_BATCH)
        if not (isinstance(size, int) and 1 <= size <= prompts):
            yield f"{MINI_BATCH}={size} must be between 1 and data.train_batch_size={prompts}."
            return
        updates, wanted = settings.updates_per_rollout(self.config), self.grpo.updates_per_rollout
        derived = OmegaConf.is_interpolation(get(self.config, ACTOR), "ppo_mini_batch_size")
        if derived and prompts % wanted:
            yield f"data.train_batch_size={prompts} must be a multiple of grpo.updates_per_rollout={wanted}."
        elif updates != wanted and "grpo.updates_per_rollout" in self.typed:
            yield f"{MINI_BATCH}={size} gives {updates} updates, but grpo.updates_per_rollout={wanted}. Remove one."
        elif derived:
            yield from on_policy_problems(self.config, self.method, self._add("grpo.updates_per_rollout", 4))
        else:
            yield from on_policy_problems(self.config, self.method, self._add(MINI_BATCH, max(prompts // 4, 1)))

    def _corrections_off(self, names: list[str], why: str) -> Iterator[str]:
        for name in names:
            yield from self._expect(f"{CORRECTION}.{name}", [NO_CORRECTION[name]], why)

    def _correction(self) -> Iterator[str]:
        if self.grpo.loss == "bypass_mode":
            yield from self._expect(f"{CORRECTION}.bypass_mode", [True], "grpo.loss=bypass_mode needs it.")
            allowed = [None, get(self.config, CORRECTION)]
            yield from self._expect(f"{ACTOR}.policy_loss.rollout_correction", allowed, f"Use {CORRECTION} alone.")
        elif get(self.config, f"{CORRECTION}.bypass_mode"):
            why = "In bypass mode only grpo.loss=bypass_mode applies it."
            yield from self._corrections_off(["rollout_is", "rollout_rs", "loss_type"], why)
        if self.method.rollout_weight_cap:
            why = "grpo.rollout_weight_cap, which several temperatures imply, already corrects for the sampler."
            yield from self._corrections_off(["rollout_is", "bypass_mode"], why)
        for part in self.method.loss_parts:
            if part in self.method.parts.corrections and part.traits.reweights:
                yield from self._corrections_off(["rollout_is", "bypass_mode"], f"{part.name} already does that.")
            elif part.traits.reweights:
                yield from self._corrections_off(["rollout_is"], f"{part.name} already corrects for the sampler.")
        if self.method.declares("anchored"):
            why = "Under an anchored sampler it would compare log-probs across two prompts."
            yield from self._corrections_off(["rollout_is", "rollout_rs", "bypass_mode"], why)
        if corrects_for_sampler(self.config, self.method):
            why = "Correcting for the sampler needs its log-probs."
            yield from self._expect(f"{ROLLOUT}.calculate_log_probs", [True], why)

    def _sampling(self) -> Iterator[str]:
        method, rollout = self.method, self.config.actor_rollout_ref.rollout
        verls_term = get(self.config, f"{ACTOR}.use_kl_loss") or get(self.config, f"{ACTOR}.entropy_coeff")
        yield from rules.row_share_problems(method, bool(verls_term))
        yield from rules.temperature_problems(f"{ROLLOUT}.temperature", rollout.temperature)
        yield from rules.group_problems(method, f"{ROLLOUT}.n={rollout.n}", rollout.n * method.group_factor)
        if method.declares("own_temperature"):
            why = "Each row is sampled and scored at the temperature that grpo.samplers gives it."
            yield from self._expect(f"{ROLLOUT}.temperature", [1.0], why)
        replays = settings.replays_routing(self.config) or rollout.get("enable_rollout_routing_replay")
        if replays and method.declares("anchored"):
            yield "Router replay records routes for a prompt that the anchor replaces. Turn one of them off."
        if method.allocator:  # it can compare its options with the budget only when it is called
            prompts = self.config.data.train_batch_size
            try:
                method.allocate(
                    Pool(rollout.n * prompts, torch.zeros(prompts, method.allocator.traits.history)), step=1
                )
            except ConfigError as error:
                yield f"{ROLLOUT}.n={rollout.n}: {error}"
            except DataError:  # it reads a column, which only the run has
                return


def corrects_for_sampler(config: DictConfig, method: Method) -> bool:
    verls = any(get(config, f"{CORRECTION}.{key}") for key in ("rollout_is", "rollout_rs", "bypass_mode"))
    return verls or method.reads_sampler


def on_policy_problems(config: DictConfig, method: Method, fix: str) -> Iterator[str]:
    """Refuse a loss that needs several updates and gets one.

    In bypass mode the old policy is the sampler, so that even the first update is off-policy.
    """
    if not get(config, f"{CORRECTION}.bypass_mode"):
        updates = settings.updates_per_rollout(config) * get(config, f"{ACTOR}.ppo_epochs")
        yield from rules.on_policy_problems(method, updates, fix)
