"""The loss that verl's engines call on each micro-batch."""

import copy
import math
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.core_algos import get_policy_loss_fn, kl_penalty
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import AggregationType, Metric

from grpo_plugins.api.tokens import Tokens, usable_log_probs
from grpo_plugins.core.method import Method, weighted_sum
from grpo_plugins.hosts.common.metrics import token_sums
from grpo_plugins.hosts.verl.learner.layout import COLUMN, TOKEN_FIELDS
from grpo_plugins.hosts.verl.learner.worker import Update
from grpo_plugins.hosts.verl.settings import uses_verl_kl, verl_names

NOT_SCORED = math.inf
"""The value that stands for the old log-probs of a row that did not need that pass. Its ratio is then 1."""


class MethodLoss:
    def __init__(self, config: DictConfig, method: Method) -> None:
        actor = copy.deepcopy(config).actor_rollout_ref.actor
        if method.config.loss == "bypass_mode":  # verl's loss reads its settings there, and V1 does not copy them
            OmegaConf.update(
                actor, "policy_loss.rollout_correction", config.algorithm.rollout_correction, force_add=True
            )
        self.actor = omega_conf_to_dataclass(actor)
        self.verl_kl = uses_verl_kl(config, method)
        # Each worker builds the method from its own installed plugins; no function is pickled.
        self._recipe = (method.config, method.response_budget)
        self._method: Method | None = None

    @property
    def method(self) -> Method:
        if self._method is None:
            self._method = Method(self._recipe[0], response_budget=self._recipe[1], host_names=verl_names())
        return self._method

    def __call__(self, model_output: dict, data: TensorDict, dp_group: Any = None) -> tuple[Tensor, dict]:
        update, actor = tu.get(data, "grpo_update"), self.actor
        padded = _padded_responses(model_output, data)
        log_probs, entropy = padded["log_probs"], padded.get("entropy")
        # Without that pass they are the sampler's in bypass mode, and otherwise the update is on-policy.
        old = padded["old_log_probs"] if update.old_pass_ran else padded.get("old_log_probs", log_probs)
        tokens = Tokens(
            log_probs,
            torch.where(usable_log_probs(old), old, log_probs),  # neither NOT_SCORED nor a fault of the sampler's
            padded["advantages"],
            padded["response_mask"],
            padded.get("ref_log_prob"),
            padded.get("rollout_log_probs"),
            entropy,
            {name.removeprefix(COLUMN): values for name, values in padded.items() if name.startswith(COLUMN)},
            update.step,
            padded.get("teacher_log_probs"),
        )
        # The engines average gradients over ranks, while the row weights already cover all of them.
        weights = data["grpo_weight"] * data["dp_size"]
        corrections = padded.get("rollout_is_weights")
        ours = self.method.loss_terms(tokens, weights, 1.0 if corrections is None else corrections)
        means: dict[str, Any] = {}
        if self.method.parts.loss:
            tokens.report("ppo_kl", -tokens.log_ratio)
        else:
            ours["pg_loss"], means = self._verl_policy_loss(tokens, corrections, update, data["dp_size"])
        loss = torch.stack(list(ours.values())).sum()
        terms = {"actor/pg_loss": ours.pop("pg_loss")} | {f"grpo/{name}": term for name, term in ours.items()}

        if self.verl_kl:
            kl = kl_penalty(tokens.log_probs, tokens.ref_log_probs, actor.kl_loss_type)
            terms["actor/kl_loss"] = weighted_sum(kl, tokens.mask, weights)
            loss = loss + actor.kl_loss_coef * terms["actor/kl_loss"]
            means["actor/kl_coef"] = actor.kl_loss_coef
        if actor.entropy_coeff or actor.calculate_entropy:
            terms["actor/entropy_loss"] = weighted_sum(tokens.entropy, tokens.mask, weights)
        if actor.entropy_coeff:
            loss = loss - actor.entropy_coeff * terms["actor/entropy_loss"]
        if not update.old_pass_ran:
            if entropy is not None:
                tokens.report("entropy", tokens.entropy)
            elif "rollout_log_probs" not in padded:  # nothing else estimates it
                tokens.report("entropy", -tokens.log_probs)
            if "rollout_log_probs" in padded:
                tokens.report("rollout_probs_diff", (tokens.log_probs.exp() - tokens.rollout_log_probs.exp()).abs())

        # Sums, which the driver divides, so that no split can bias them. verl will average them over the ranks.
        terms |= {name: total * data["dp_size"] for name, total in token_sums(tokens).items()}
        sums = dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True))  # one device sync
        return loss, Metric.from_dict(sums, AggregationType.SUM) | Metric.from_dict(means, AggregationType.MEAN)

    def _verl_policy_loss(
        self, tokens: Tokens, corrections: Tensor | None, update: Update, ranks: int
    ) -> tuple[Tensor, dict]:
        config = self.method.config
        if isinstance(ours := self.method.sampler_weight(tokens), Tensor):
            corrections = ours if corrections is None else ours * corrections
        self.actor.global_batch_info.update(
            dp_size=ranks,
            batch_num_tokens=max(update.tokens, 1),
            global_batch_size=max(update.size, 1),
            loss_scale_factor=config.length_normalizer or self.method.response_budget,
        )
        # Some of verl's losses refuse a micro-batch with no token, such as fillers make, and every rank must log the
        # same metrics. So they see its padding, which is all zeros.
        has_tokens = tokens.mask.any()
        loss, metrics = get_policy_loss_fn(config.loss)(
            old_log_prob=tokens.old_log_probs,
            log_prob=tokens.log_probs,
            advantages=tokens.advantages,
            response_mask=tokens.mask | ~has_tokens,
            loss_agg_mode=config.aggregation,
            config=self.actor,
            rollout_is_weights=corrections,
        )
        return loss * has_tokens, metrics


def _padded_responses(model_output: dict, data: TensorDict) -> dict[str, Tensor]:
    """Each field as `[rows, longest response]`, by one gather. Past a response's end the mask is False."""
    starts = data["response_mask"].offsets()
    lengths = starts.diff()
    steps = torch.arange(int(lengths.max()), device=lengths.device)
    inside = steps < lengths[:, None]
    in_response = (starts[:-1, None] + steps) * inside
    # The model's outputs cover the prompt too, and position i predicts token i + 1.
    in_sequence = ((data["input_ids"].offsets()[1:] - lengths - 1)[:, None] + steps) * inside

    names = [name for name in data.keys() if name in TOKEN_FIELDS or name.startswith(COLUMN)]  # noqa: SIM118
    padded = {name: data[name].values()[in_response] for name in names}
    padded["response_mask"] = data["response_mask"].values()[in_response].bool() & inside
    for name in ("log_probs", "entropy"):
        if (output := model_output.get(name)) is not None:
            padded[name] = (output.values() if output.is_nested else output)[in_sequence]
    return padded
