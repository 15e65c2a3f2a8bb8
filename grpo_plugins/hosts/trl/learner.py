"""Makes TRL's accumulation steps follow the method's plan, and computes their loss."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl import GRPOTrainer
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.utils import use_adapter

from grpo_plugins.api.tokens import Tokens
from grpo_plugins.core.method import Method
from grpo_plugins.hosts.common.metrics import token_means, token_sums
from grpo_plugins.hosts.common.savings import Saving, gradient_on_dead_rows
from grpo_plugins.hosts.common.update_plan import MiniBatch, UpdatePlan
from grpo_plugins.hosts.trl.micro_batches import MicroBatch, split_into_steps
from grpo_plugins.hosts.trl.rollout import Rollout
from grpo_plugins.inspection.signs import Watch

TRL_NAMES = {"entropy": "entropy", "kl": "kl", "clip_q1": "clip_ratio/high_mean", "clip_q3": "clip_ratio/low_mean"}
"""TRL's names for the metrics that it also has. Both names are logged, so that dashboards go on working."""


@dataclass
class AccumulationStep:
    """One accumulation step of one process."""

    micro_batch: MicroBatch | None
    """This process's rows, or None if no process has a row left for this step."""
    mini_batch: MiniBatch
    last: bool
    """Whether the optimiser steps after this one."""


class Learner(GRPOTrainer):
    method: Method
    _teacher: Any = None
    _rollout_number: int
    _sums: Counter[str]
    """The metrics' sums over this process's part of the current mini-batch."""

    @property
    def _dead_rows(self) -> Saving:
        reasons = list(gradient_on_dead_rows(self.method))
        if self.args.entropy_coef:
            reasons.append("the entropy bonus is on")
        if not self.method.config.skip_dead_work:
            reasons.append("grpo.skip_dead_work=false")
        return Saving("skip rows with zero advantage", reasons)

    def _lay_out(self, rollout: Rollout, plan: UpdatePlan, current: int) -> list[AccumulationStep]:
        """Lay one pass over the rollout out as accumulation steps.

        `current` is the mini-batch that runs next, which is 0 except on resuming.
        """
        rank, ranks = self.accelerator.process_index, self.accelerator.num_processes
        accumulation = self.args.gradient_accumulation_steps
        padding = (self._tokenizer.pad_token_id, self.pad_to_multiple_of, self.accelerator.device)
        advantages, steps = plan.estimate.advantages, []
        for mini_batch in plan.mini_batches:
            dealt = split_into_steps(
                mini_batch.rows, rollout.sequence_lengths, accumulation, self.args.per_device_train_batch_size * ranks
            )
            # The idle steps go first, because the last one is where processes exchange gradients.
            for number, rows in enumerate([None] * (accumulation - len(dealt)) + dealt, start=1):
                if rows is None and self.is_deepspeed_enabled:  # its engine expects a forward before each backward
                    rows = mini_batch.rows[:0]
                micro_batch = None
                if rows is not None:
                    mine = rows[rank::ranks]
                    responses = [rollout.responses[row] for row in mine.tolist()]
                    columns = {name: [values[row] for row in mine.tolist()] for name, values in plan.columns.items()}
                    micro_batch = MicroBatch.of(responses, advantages[mine], plan.weights[mine], columns, *padding)
                steps.append(AccumulationStep(micro_batch, mini_batch, number == accumulation))

        on_policy = self.method.config.skip_dead_work and self.num_iterations == 1
        self._score_fixed_policies(steps[(current + 1) * accumulation :] if on_policy else steps, steps)
        self._sums = Counter()

        tokens = [int(rollout.sequence_lengths[mini_batch.rows].sum()) for mini_batch in plan.mini_batches]
        passes = self.num_iterations + self.method.declares("reference")
        run = passes * sum(tokens) + sum(tokens[current + 1 :] if on_policy else tokens)
        saved = 1 - run / ((passes + 1) * int(rollout.sequence_lengths.sum()))
        self._metrics["train"]["grpo/tokens_saved_share"].append(saved)
        return steps

    def _score_fixed_policies(self, off_policy: Sequence[AccumulationStep], every: Sequence[AccumulationStep]) -> None:
        no_checkpoints = disable_gradient_checkpointing(self.model, self.args.gradient_checkpointing_kwargs)
        with torch.no_grad(), no_checkpoints, self.accelerator.autocast():
            for batch in filter(None, (step.micro_batch for step in off_policy)):
                batch.old_log_probs = batch.score(self.model).log_probs
            if self.method.declares("reference"):
                with self._reference() as reference:
                    for batch in filter(None, (step.micro_batch for step in every)):
                        batch.ref_log_probs = batch.score(reference).log_probs
            if self._teacher is not None:
                for batch in filter(None, (step.micro_batch for step in every)):
                    batch.teacher_log_probs = batch.score(self._teacher).log_probs

    @contextmanager
    def _reference(self) -> Iterator[Any]:
        """Yield the reference model.

        Under PEFT, TRL keeps no second model: it turns the adapter off, or keeps a copy of it named "ref".
        """
        if self.ref_model is not None:
            yield self.ref_model
            return
        model = self.accelerator.unwrap_model(self.model)
        with use_adapter(model, adapter_name="ref" if "ref" in model.peft_config else None):
            yield self.model

    def _compute_loss(self, model: Any, inputs: Any) -> Tensor:
        if not isinstance(inputs, AccumulationStep):  # evaluation
            return super()._compute_loss(model, inputs)
        if (batch := inputs.micro_batch) is None:
            return torch.zeros((), device=self.accelerator.device, requires_grad=True)
        with self.accelerator.autocast():
            output = batch.score(model)
        old = output.log_probs.detach() if batch.old_log_probs is None else batch.old_log_probs
        tokens = Tokens(
            output.log_probs,
            old,
            batch.advantages,
            batch.mask,
            batch.ref_log_probs,
            batch.rollout_log_probs,
            output.entropy,
            batch.columns,
            self._rollout_number,
            batch.teacher_log_probs,
        )
        terms = self.method.loss_terms(tokens, batch.weights)
        loss = torch.stack(list(terms.values())).sum()
        tokens.report("entropy", tokens.entropy)
        if self.args.entropy_coef:  # TRL's bonus is a mean over tokens, whatever the aggregation
            loss = loss - self.args.entropy_coef * tokens.entropy.sum() / max(inputs.mini_batch.tokens, 1)

        sums = terms | token_sums(tokens) | {"tokens": tokens.mask.sum()}
        self._sums.update(
            dict(zip(sums, torch.stack([total.float() for total in sums.values()]).tolist(), strict=True))
        )
        if inputs.last:
            self._log_update(inputs.mini_batch)
        # Gradients are averaged over processes, while the row weights already cover all of them.
        return loss * self.accelerator.num_processes

    @cached_property
    def _watch(self) -> Watch:
        return Watch()

    def _log_update(self, mini_batch: MiniBatch) -> None:
        sums: Counter[str] = Counter()
        for part in gather_object([self._sums]):
            sums.update(part)
        self._sums = Counter()
        metrics = self._metrics["train"]
        if "kl_loss" in sums:
            metrics["grpo/kl_loss"].append(sums["kl_loss"])
        means = token_means(sums, mini_batch.tokens, sums["tokens"])
        for sign in self._watch.see(self.state.global_step + 1, {f"grpo/{name}": mean for name, mean in means.items()}):
            logging.getLogger(__name__).warning(sign)
        for name, mean in means.items():
            if name != "entropy":
                metrics[f"grpo/{name}"].append(mean)
            if name in TRL_NAMES:
                metrics[TRL_NAMES[name]].append(mean)
