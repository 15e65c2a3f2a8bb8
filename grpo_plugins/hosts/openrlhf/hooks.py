"""The class for --algo.hooks: a recipe's method in the patched OpenRLHF."""

import math
import sys
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from openrlhf.trainer.ppo_utils.hooks import AlgorithmHooksBase
from torch import Tensor

from grpo_plugins.api.rows import as_numbers
from grpo_plugins.core.method import Method
from grpo_plugins.core.rewards import bind_reward
from grpo_plugins.errors import ConfigError, DataError, GrpoError, raise_all
from grpo_plugins.hosts.common.metrics import mean_reports
from grpo_plugins.hosts.common.outcomes import Columns, stop_if_most_failed, tied_at, unfilled_batch
from grpo_plugins.hosts.common.rollout_plan import ScoredRows, plan_rollout
from grpo_plugins.hosts.openrlhf import patching
from grpo_plugins.hosts.openrlhf.conflicts import conflicts
from grpo_plugins.hosts.openrlhf.flags import task_of, verl_only_keys
from grpo_plugins.hosts.openrlhf.prompts import prepare_rows
from grpo_plugins.hosts.openrlhf.records import Outcome, Request, Run


class Hooks(AlgorithmHooksBase):
    def __init__(self, args: Any) -> None:
        try:
            self._run = _checked_run(args)
        except GrpoError as error:
            print(f"error: {error}", file=sys.stderr)
            raise SystemExit(2) from None
        self._data_flags, self._prompts = args.data, args.rollout.batch_size
        self._position = 0
        self._spare_rows: float = math.inf
        """How many groups may be dropped before the first update. After that many, the data ends with no step taken."""
        self._dropped: list[Outcome] = []
        self._ties: list[float] = []
        self._mixed = 0
        """What dynamic sampling has dropped and kept since the last update."""

    def prepare_dataset(self, data: Any, tokenizer: Any, is_eval: bool) -> list[dict[str, Any]]:
        rows = prepare_rows(data, tokenizer, self._run, self._data_flags, training=not is_eval)
        if is_eval:
            return rows
        self._spare_rows = len(rows) - self._prompts
        if self._spare_rows < 0:
            raise DataError(f"The training data has {len(rows)} rows, fewer than --rollout.batch_size {self._prompts}.")
        return rows

    def resume(self, checkpoint_states: dict[str, Any]) -> None:
        self._position, self._spare_rows = checkpoint_states["total_consumed_prompts"], math.inf

    def prepare_labels(self, labels: list[Request]) -> list[Request]:
        """Number the prompts, since their seeds follow from their positions.

        Only training prompts count, as in a checkpoint.
        """
        first = self._position
        self._position += sum(label.training for label in labels)
        return [replace(label, position=position) for position, label in enumerate(labels, first)]

    def keep_group(self, samples: list[Any]) -> bool:
        """Whether dynamic sampling keeps a group.

        OpenRLHF's own filter reads the mean, so it would keep a group that ties at 0.5, and it never gives up.
        """
        dynamic = self._run.method.config.dynamic_sampling
        assert dynamic is not None
        group = [sample.labels[0] for sample in samples]
        scored = [outcome for outcome in group if outcome.reward is not None]
        values = _columns(scored).outcome(dynamic.metric, [outcome.reward for outcome in scored]) if scored else []
        if (value := tied_at(values)) is None:
            self._mixed += 1
            return True
        self._dropped += group
        self._ties.append(value)
        if len(self._ties) > min((dynamic.max_rounds - 1) * self._prompts, self._spare_rows):
            _stop_if_most_failed(self._dropped)
            raise unfilled_batch(dynamic, self._ties, self._mixed, self._prompts)
        return False

    def compute_advantages(self, samples: list[Any]) -> tuple[list[list[Any]], dict[str, float]]:
        method = self._run.method
        # Groups arrive as they finish, which would give the first update the shortest responses.
        samples = sorted(samples, key=lambda sample: sample.labels[0].position)
        outcomes: list[Outcome] = [sample.labels.pop() for sample in samples]
        _stop_if_most_failed(outcomes)
        rows = ScoredRows(
            rewards=as_numbers("rewards", [outcome.reward for outcome in outcomes]),
            group_ids=[outcome.position for outcome in outcomes],
            lengths=torch.stack([sample.action_mask.sum() for sample in samples]),
            truncated=torch.stack([sample.truncated for sample in samples]),
            columns=_columns(outcomes),
            temperatures=[outcome.draw.temperature for outcome in outcomes],
            wordings=torch.tensor([outcome.draw.wording for outcome in outcomes]),
        )
        updates = method.config.updates_per_rollout
        plan = plan_rollout(method, rows, updates, drop_dead_rows=False, step=None)
        if kept := [name for name, state in method.state.items() if state]:  # the rehearsal's rows did not show it
            raise ConfigError(f"{kept[0]} keeps a state, which a resumed run on OpenRLHF would lose.")
        for sample, advantage, weight in zip(samples, plan.estimate.advantages, plan.weights, strict=True):
            sample.advantages, sample.loss_weight = advantage.float() * sample.action_mask, weight.float()
        # A list is the only kind of field of ours that OpenRLHF carries to the loss untouched.
        for number, sample in enumerate(samples):
            sample.labels.append({name: values[number] for name, values in plan.columns.items()})

        metrics = plan.metrics | mean_reports(outcome.reports for outcome in outcomes)
        numbers = [{name: v for name, v in outcome.extras.items() if isinstance(v, float)} for outcome in outcomes]
        metrics |= mean_reports(numbers, prefix="")  # as OpenRLHF names extra logs
        metrics["grpo/rollouts"] = len(samples) + len(self._dropped)
        if method.config.dynamic_sampling:
            metrics["grpo/filtered_share"] = len(self._ties) / (len(self._ties) + self._prompts)
        self._dropped, self._ties, self._mixed, self._spare_rows = [], [], 0, math.inf
        # Groups have one size, so the plan's mini-batches are equal runs. Its rows of weight 0 stay, to fill the ranks.
        size = len(samples) // updates
        return [samples[start : start + size] for start in range(0, len(samples), size)], metrics

    def compute_loss(
        self, experience: Any, action_log_probs: Tensor, entropy: Tensor | None
    ) -> tuple[Tensor, dict[str, float]]:
        mask = experience.action_mask.bool()
        columns = {}
        for name in experience.labels[0]:
            values = torch.cat([row[name] for row in experience.labels])
            columns[name] = torch.zeros(mask.shape, device=mask.device).masked_scatter(mask, values.to(mask.device))
        return self._run.method.loss(
            action_log_probs,
            experience.action_log_probs,
            experience.advantages,
            experience.action_mask,
            experience.loss_weight,
            experience.base_action_log_probs,
            experience.rollout_log_probs,
            entropy,
            columns,
        )


def _checked_run(args: Any) -> Run:
    patching.verify(patching.installed_package())
    if not (recipe := args.algo.hooks_config):
        raise ConfigError("--algo.hooks_config must name a recipe or a YAML file.")
    budget = args.rollout.max_new_tokens
    # A missing budget is one of the conflicts, and 1 stands in for it until they are reported.
    method = Method.from_recipe(recipe, response_budget=max(budget or 1, 1))
    raise_all(conflicts(args, method, {word.partition("=")[0] for word in sys.argv}))
    urls = tuple(args.reward.remote_url.split(","))
    if task := task_of(urls[0]):
        bind_reward(task).check()
    if unread := verl_only_keys(recipe):
        print(f"warning: OpenRLHF does not read these keys of {recipe}: {', '.join(unread)}", file=sys.stderr)
    rows = args.rollout.n_samples_per_prompt
    return Run(method.config.model_dump_json(), budget, args.data.max_len - budget, rows, urls, args.train.seed)


def _stop_if_most_failed(outcomes: list[Outcome]) -> None:
    stop_if_most_failed(Counter(outcome.failure for outcome in outcomes if outcome.failure), len(outcomes))


def _columns(outcomes: list[Outcome]) -> Columns:
    return Columns([outcome.extras for outcome in outcomes], [outcome.columns for outcome in outcomes])
