"""One step of the learner, from the stored rollouts to the update. Each pass runs only the rows that it needs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor
from transfer_queue import KVBatchMeta
from verl.protocol import DataProto
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils.metric import reduce_metrics
from verl.workers.utils.padding import response_to_nested

from grpo_plugins.api.draws import derive_seed
from grpo_plugins.api.tokens import usable_log_probs
from grpo_plugins.core.method import Method
from grpo_plugins.hosts.common.metrics import OVER_ALL_TOKENS, OVER_RUN_TOKENS, gradient_by_solve_rate, token_means
from grpo_plugins.hosts.common.rollout_plan import ScoredRows, plan_rollout
from grpo_plugins.hosts.verl.learner.dealing import Limits
from grpo_plugins.hosts.verl.learner.layout import (
    COLUMN,
    LEAN_FIELDS,
    MODEL_FIELDS,
    TOKEN_FIELDS,
    laid_out,
    row_sizes,
)
from grpo_plugins.hosts.verl.learner.lean.prefixes import needed_tokens, repeated_share
from grpo_plugins.hosts.verl.learner.loss import NOT_SCORED
from grpo_plugins.hosts.verl.learner.savings import Savings
from grpo_plugins.hosts.verl.learner.verl_estimator import verl_advantages
from grpo_plugins.hosts.verl.learner.worker import Update
from grpo_plugins.hosts.verl.loss_metrics import verl_metric_names
from grpo_plugins.hosts.verl.settings import CORRECTION, attention_of, get, updates_per_rollout
from grpo_plugins.hosts.verl.stored_rows import StoredRows, row_sums
from grpo_plugins.hosts.verl.stored_turns import StoredTurns

Stage = Callable[[KVBatchMeta, dict], Any]
"""One of verl's own stages, which takes a batch and the metrics to add to."""
LEAST_SHARED = 0.05
"""The share of repeated tokens below which a step keeps flash-attn's kernel, which ours is no faster than."""
SAMPLED_ROWS = 64
"""How many of a step's rows the share of repeated tokens is measured on."""


@dataclass(frozen=True)
class Learner:
    """What stays the same from step to step."""

    config: DictConfig
    method: Method
    savings: Savings
    end_tokens: list[int]
    ranks: dict[str, int]
    """The data-parallel ranks of the `actor`, the `rollout` (old log-probs) and any separate `ref`."""
    tokenizer: Any = None

    @property
    def updates(self) -> int:
        """Mini-batches in each batch that verl hands over. `separate_async` hands them over one by one."""
        return 1 if self.method.config.trainer == "separate_async" else updates_per_rollout(self.config)


class Step:
    """The learner's work on one batch.

    The trainer calls the public methods in the order in which they stand, and each adds to `metrics`.
    """

    def __init__(self, learner: Learner, batch: KVBatchMeta, number: int, metrics: dict, first_batch: bool) -> None:
        """Start on a batch.

        `separate_async` hands a step over in several batches, and only the first is still on the old policy.
        """
        self._learner, self._number, self.metrics = learner, number, metrics
        self._config, self._method, self._savings = learner.config, learner.method, learner.savings
        self._stored = StoredRows(batch, learner.tokenizer if learner.method.declares("hints") else None)
        self._bypass = bool(get(self._config, f"{CORRECTION}.bypass_mode"))
        # Rejection edits the mask from the old log-probs, so the plan must wait for them.
        self._rejects = bool(get(self._config, f"{CORRECTION}.rollout_rs")) and not self._bypass
        self._starts_on_policy = self._savings.old_pass.on and first_batch
        # For the whole step, so that the old and the new log-probs come from one kernel.
        self._share_prompts = self._savings.shared_prompts.on and (
            attention_of(self._config) != "flash_attention_2" or self._repeated_share() >= LEAST_SHARED
        )
        self._sizes = row_sizes(self._stored, self._share_prompts)
        self.old_pass_ran = False
        self._tokens_run = 0
        if not self._rejects:
            self._make_plan()

    def score_old_policy(self, stage: Stage) -> None:
        if self._bypass:  # verl only copies the sampler's log-probs
            stage(self._stored.batch, self.metrics)
            return
        if self._rejects:
            rows = torch.arange(len(self._stored.batch))
        else:
            rows = self.plan.rows(first_mini_batch=1 if self._starts_on_policy else 0)
            if self._savings.old_pass_of_dead_rows.on:
                rows = rows[self.plan.has_signal[rows]]
        self._old_rows = rows
        if len(rows):
            self.old_pass_ran = True
            with self._pass("rollout", [rows], "responses", "rollout_log_probs") as (part, _):
                stage(part, self.metrics)
            self._correct_rollout(rows)
        if self._rejects:
            self._make_plan()

    def score_reference(self, stage: Stage) -> None:
        if len(rows := self.plan.rows()):
            # Under LoRA the reference is the actor with its adapter turned off.
            with self._pass("ref" if "ref" in self._learner.ranks else "rollout", [rows]) as (part, _):
                stage(part, self.metrics)

    def score_teacher(self, teacher: Any) -> None:
        if len(rows := self.plan.rows()):
            self.metrics |= teacher.score(self._stored, rows, self.plan.estimate.hints, self._share_prompts)

    def store_advantages(self) -> None:
        stored, plan, estimate = self._stored, self.plan, self.plan.estimate
        if estimate.turn_values is not None:
            values = self._turns.per_token(estimate.per_turn)
        elif self._method.parts.estimator:
            values = stored.per_token(estimate.advantages).values()
        else:
            values = verl_advantages(self._config, self._method, stored, estimate, self._mask.to_padded_tensor(0))
        advantages = torch.nested.nested_tensor_from_jagged(values * self._mask.values(), self._mask.offsets())
        stored.store(advantages=advantages, returns=advantages, grpo_weight=plan.weights.float())
        for name, rows in plan.columns.items():
            column = torch.nested.nested_tensor_from_jagged(torch.cat(rows), self._mask.offsets())
            stored.store(None, **{COLUMN + name: column})
        pull = row_sums(advantages.abs()) * plan.weights
        self.metrics |= gradient_by_solve_rate(self._rewards, estimate.groups, estimate.rewarded, pull)
        if self.old_pass_ran and len(rest := plan.rows()[~torch.isin(plan.rows(), self._old_rows)]):
            # TransferQueue sends a field only if every row has it.
            stored.store(rest, old_log_probs=stored.per_token(torch.full((len(rest),), NOT_SCORED), rest))

    def update(self, update_actor: Callable[[KVBatchMeta], Any]) -> None:
        actor = self._config.actor_rollout_ref.actor
        entropy_for_loss = actor.calculate_entropy or actor.entropy_coeff or self._method.declares("entropy")
        # With no old pass the logged entropy comes from this one, unless verl's head would hold extra logits for it.
        entropy_for_log = self._savings.lean_head.on and not self.old_pass_ran
        parts = [mini_batch.rows for mini_batch in self.plan.mini_batches]
        columns = [COLUMN + name for name in self.plan.columns]
        with self._pass("actor", parts, *TOKEN_FIELDS, *columns, "grpo_weight") as (batch, sizes):
            updates = self._updates(sizes)
            batch.extra_info.update(
                grpo_updates=updates,
                calculate_entropy=bool(entropy_for_loss or entropy_for_log),
                temperature=self._config.actor_rollout_ref.rollout.temperature,
            )
            self._log_update(reduce_metrics(update_actor(batch)["metrics"]), len(updates))

    @property
    def rewards(self) -> Tensor:
        return self._rewards

    def _repeated_share(self) -> float:
        first = torch.arange(min(len(self._stored.batch), SAMPLED_ROWS))
        return repeated_share(needed_tokens(self._stored.fetch(*LEAN_FIELDS, rows=first)))

    def _make_plan(self) -> None:
        stored, budget = self._stored, self._config.actor_rollout_ref.rollout.response_length
        data = stored.fetch("response_mask", "rm_scores", "rollout_log_probs", "grpo_temperature")
        self._mask, self._rewards = data["response_mask"], row_sums(data["rm_scores"])
        self._trained_tokens = row_sums(self._mask)
        several_outputs = len(set(zip(stored.uids, stored.draws, strict=True))) < len(stored.uids)
        self._turns = StoredTurns(stored, self._rewards)
        rows = ScoredRows(
            self._rewards,
            stored.uids,
            stored.response_lengths,
            stored.truncated(budget, self._learner.end_tokens),
            stored.columns(),
            data["grpo_temperature"],
            data["grpo_wording"],
            self._trained_tokens,
            stored.draws if several_outputs else None,
            stored.own_lengths() if self._rejects else None,
            turns=self._turns,
        )
        updates, seed = self._learner.updates, self._config.actor_rollout_ref.actor.data_loader_seed
        self.plan = plan_rollout(self._method, rows, updates, self._savings.dead_rows.on, self._number, seed)
        self.metrics |= self.plan.metrics
        if "rollout_log_probs" in data and self._trained_tokens.any():
            sampled = data["rollout_log_probs"].values()[self._mask.values().bool()]
            usable = usable_log_probs(sampled)
            self.metrics["grpo/sampled_entropy"] = -sampled[usable].mean().item()
            self.metrics["grpo/bad_sampler_log_prob_share"] = (~usable).float().mean().item()

    @contextmanager
    def _pass(self, role: str, parts: Sequence[Tensor], *fields: str) -> Iterator[tuple[KVBatchMeta, list[int]]]:
        """A batch with the rows of `parts` dealt out to the ranks, and with only the fields that the pass reads."""
        if own_temperature := self._method.declares("own_temperature"):
            fields += ("grpo_temperature",)
        lean_head, share_prompts = self._savings.lean_head.on, self._share_prompts
        group = self._config.actor_rollout_ref.rollout.n if share_prompts else 1
        limits = Limits.of(self._config, role, self._learner.ranks[role], group)
        self._tokens_run += sum(int(self._stored.sequence_lengths[rows].sum()) for rows in parts)
        names = list(dict.fromkeys([*(LEAN_FIELDS if share_prompts else MODEL_FIELDS), *fields]))
        with laid_out(self._stored, self._sizes, parts, limits, names) as (batch, sizes):
            batch.extra_info.update(
                grpo_own_temperature=own_temperature,
                grpo_lean_head=lean_head,
                grpo_share_prompts=share_prompts,
            )
            yield batch, sizes

    def _correct_rollout(self, rows: Tensor) -> None:
        """Compute verl's importance weights, rejection and mismatch metrics, which stock does with the advantages."""
        correction = get(self._config, CORRECTION)
        if correction is None or not self._config.actor_rollout_ref.rollout.calculate_log_probs:
            return
        fields = ("response_mask", "old_log_probs", "rollout_log_probs")
        data = self._stored.fetch(*fields, rows=rows).select(*fields)
        padded = data.to_padded_tensor()
        sampler = padded["rollout_log_probs"]
        padded["rollout_log_probs"] = torch.where(usable_log_probs(sampler), sampler, padded["old_log_probs"])
        corrected, found = compute_rollout_correction_and_add_to_batch(DataProto(padded), correction)
        self.metrics |= found
        for name in ("rollout_is_weights", "response_mask") if self._rejects else ("rollout_is_weights",):
            if name in corrected.batch:
                self._stored.store(rows, **{name: response_to_nested(corrected.batch[name], data["response_mask"])})

    def _updates(self, sizes: list[int]) -> list[Update]:
        """Return the optimiser steps of every epoch.

        `sizes` has the number of rows that each mini-batch gives a rank.
        """
        actor, mini_batches = self._config.actor_rollout_ref.actor, self.plan.mini_batches
        generator = torch.Generator().manual_seed(derive_seed(actor.data_loader_seed, self._number))
        order = list(range(len(sizes)))  # the first epoch's order is the data's, which is already random
        for _ in range(actor.ppo_epochs - 1):
            order += torch.randperm(len(sizes), generator=generator).tolist() if actor.shuffle else range(len(sizes))
        return [
            Update(
                start=sum(sizes[:number]),
                stop=sum(sizes[: number + 1]),
                tokens=mini_batches[number].tokens,
                size=mini_batches[number].size,
                step=self._number,
                old_pass_ran=self.old_pass_ran,
            )
            for number in order
        ]

    def _log_update(self, means: dict[str, float], updates: int) -> None:
        """Add the update's metrics.

        `means` is what the workers logged, averaged by verl over the ranks and the updates.
        """
        metrics, actor, rows = self.metrics, self._config.actor_rollout_ref.actor, self.plan.rows()
        metrics["perf/mfu/actor"] = means.pop("mfu")
        sums = {}
        for name, mean in means.items():
            if name.startswith((OVER_ALL_TOKENS, OVER_RUN_TOKENS)):
                sums[name] = mean * updates / actor.ppo_epochs
            else:
                metrics[name if name.startswith(("actor/", "grpo/")) else f"actor/{name}"] = mean
        all_tokens = sum(mini_batch.tokens for mini_batch in self.plan.mini_batches)
        metrics |= verl_metric_names(token_means(sums, all_tokens, int(self._trained_tokens[rows].sum())))
        metrics.setdefault("actor/entropy", metrics.get("grpo/sampled_entropy", math.nan))

        lengths = self._stored.sequence_lengths
        stock_passes = actor.ppo_epochs + int(not self._bypass) + int(actor.use_kl_loss)
        tokens_run = self._tokens_run + (actor.ppo_epochs - 1) * int(lengths[rows].sum())
        metrics["grpo/tokens_saved_share"] = 1 - tokens_run / (stock_passes * int(lengths.sum()))
        metrics["grpo/optimizer_steps"] = updates
