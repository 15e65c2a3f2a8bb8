"""A GRPO variant as one object: what every host adapter, and anyone with their own loop, calls."""

import copy
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import Tensor

from grpo_plugins.api.candidates import Candidates
from grpo_plugins.api.draws import Draw, Prompt
from grpo_plugins.api.groups import Batch
from grpo_plugins.api.pool import Pool
from grpo_plugins.api.record import PromptsRecord
from grpo_plugins.api.rows import as_codes, as_flags, as_lengths, as_numbers, refuse_rows
from grpo_plugins.api.tokens import Tokens
from grpo_plugins.api.traits import AllocatorTraits, DrawTraits, TokenTraits
from grpo_plugins.core.aggregation import row_weights
from grpo_plugins.core.config import MethodConfig, bind_parts, parse_config, weight_cap
from grpo_plugins.core.estimation import Estimate, estimate, reads_turns
from grpo_plugins.core.plugin_state import storable
from grpo_plugins.core.recipe_files import load_recipe
from grpo_plugins.core.registry import Bound, Registry, installed
from grpo_plugins.core.sampling import next_allocation, next_draws, preferred
from grpo_plugins.errors import ConfigError, DataError, PluginError

MASKED_SHARE = "correction_masked_share"
"""The metric for the share of tokens that the corrections gave weight 0."""


class Method:
    """Samplers, shapers, an estimator, a loss and an aggregation, with validated options.

    `response_budget` is the most tokens that a response may have; `overlong` and Dr. GRPO's divisor default to it.
    `host_names` lets an adapter accept its host's own names, as `{"estimator": ..., "loss": ...}`.
    """

    def __init__(
        self,
        config: MethodConfig,
        *,
        response_budget: int | None = None,
        registry: Registry | None = None,
        host_names: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        if response_budget is not None and not response_budget >= 1:
            raise ConfigError(f"response_budget must be at least 1, not {response_budget}.")
        self.config = config
        self.response_budget = response_budget
        self.parts = bind_parts(config, registry or installed(), host_names or {})
        self.rollout_weight_cap = weight_cap(config, self.parts)
        self.state: dict[str, dict[str, Any]] = {}
        """Each plugin's state, by its name. It is plain JSON: save it with a checkpoint, and assign it to resume."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **context: Any) -> "Method":
        """Build a method from a `grpo:` block. Keys that are left out take the values of the `grpo` recipe."""
        try:
            block: Any = OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config
        except OmegaConfBaseException as error:
            raise ConfigError(f"Cannot resolve the grpo block: {error}") from None
        return cls(parse_config(block), **context)

    @classmethod
    def from_recipe(cls, recipe: str | Path, **context: Any) -> "Method":
        """Build a method from a built-in recipe's name or a YAML file."""
        return cls.from_config(load_recipe(recipe).grpo, **context)

    def declares(self, trait: str) -> bool:
        """Whether any of the method's plugins has this trait."""
        return bool(self.parts.declaring(trait))

    @property
    def reads_sampler(self) -> bool:
        """Whether the loss needs the sampler's log-probs."""
        return bool(self.rollout_weight_cap or self.parts.corrections) or self.declares("rollout_log_probs")

    @cached_property
    def turn_readers(self) -> list[str]:
        """The names of the estimator and the shapers that look at an episode's turns."""
        parts = (*self.parts.shapers, self.parts.estimator, *self.parts.advantage_shapers)
        return [part.name for part in parts if part and reads_turns(part, self.response_budget)]

    @property
    def needs_reward(self) -> bool:
        """Whether the method learns from a reward. It does not where the teacher alone gives the signal."""
        return not (self.parts.loss and self.parts.loss.traits.ignores_advantages)

    @property
    def loss_parts(self) -> list[Bound[TokenTraits]]:
        """The plugins that are given `Tokens`."""
        return [part for part in (self.parts.loss, self.parts.kl, *self.parts.corrections) if part]

    @property
    def group_factor(self) -> int:
        """Responses per prompt, as a multiple of the configured group size."""
        return math.prod(part.traits.group_factor for part in self.parts.draw_samplers)

    @property
    def allocator(self) -> Bound[AllocatorTraits] | None:
        """The sampler that shares a budget among a batch's prompts, if there is one."""
        return self.parts.allocator

    @property
    def draw_samplers(self) -> list[Bound[DrawTraits]]:
        """The samplers that edit one prompt's draws."""
        return self.parts.draw_samplers

    def choose(self, candidates: Candidates, step: int | None = None) -> list[int]:
        """The positions of at most `candidates.wanted` prompts to train on. Each sampler narrows the last one's."""
        positions = list(range(len(candidates.waited)))
        for sampler in self.parts.choosers:
            if not positions:
                break
            per_prompt = ("tries", "right", "waited", "earlier_tries", "earlier_right")
            history = {name: getattr(candidates, name)[positions] for name in per_prompt}
            declared = {name: candidates.column(name) for name in sampler.traits.columns}
            columns = {name: [column[n] for n in positions] for name, column in declared.items()}
            remaining = replace(candidates, columns=columns, **history)
            with self._on_driver(sampler, remaining, step):
                positions = [positions[number] for number in preferred(sampler, remaining)]
            candidates.reports |= remaining.reports
        return positions[: candidates.wanted]

    def allocate(self, pool: Pool, step: int | None = None) -> list[int]:
        """Each prompt's further draws. Add their rewards to `pool.rewards` and ask again, until all are 0."""
        if self.allocator is None:
            raise ConfigError("None of grpo.samplers allocates, so each prompt gets its group size.")
        with self._on_driver(self.allocator, pool, step):
            return next_allocation(self.allocator, pool)

    @contextmanager
    def _on_driver(self, sampler: Bound, record: PromptsRecord, step: int | None) -> Iterator[None]:
        record.step, record.state = step, copy.deepcopy(self.state.get(sampler.name, {}))
        yield
        self.state[sampler.name] = storable(sampler.name, record.state)

    def draws(self, prompt: Prompt, count: int | None = None, step: int | None = None) -> list[Draw]:
        """The next round of responses to sample. Add each to `prompt.results` and ask again, until none comes back.

        Under a sampler that allocates, `count` is what `allocate` has just given this prompt, and 0 when asking again.
        """
        if self.allocator and count is None:
            raise ConfigError(f"{self.allocator.name} decides the group sizes: pass count= from Method.allocate.")
        prompt.step = step
        return next_draws(self.parts.draw_samplers, prompt, count)

    def advantages(
        self,
        rewards: Any,
        group_ids: Iterable[Hashable],
        lengths: Any = None,
        truncated: Any = None,
        columns: Mapping[str, Any] | None = None,
        episode_ids: Iterable[Hashable] | None = None,
        step: int | None = None,
    ) -> Tensor:
        """One advantage per row: float64, or for a tensor of rewards, on its device and at least float32."""
        self._own("estimator", self.parts.estimator)
        advantages = self.estimate(rewards, group_ids, lengths, truncated, columns, episode_ids, step).advantages
        if isinstance(rewards, Tensor):
            return advantages.to(rewards.device, torch.promote_types(rewards.dtype, torch.float32))
        return advantages

    def estimate(
        self,
        rewards: Any,
        group_ids: Iterable[Hashable],
        lengths: Any = None,
        truncated: Any = None,
        columns: Mapping[str, Any] | None = None,
        episode_ids: Iterable[Hashable] | None = None,
        step: int | None = None,
        turns: Mapping[str, Any] | None = None,
    ) -> Estimate:
        """The advantages, with the rows to leave out of the loss and the metrics.

        A NaN or None reward is unscored, and a row of length 0 is a filler. Under a host's own estimator, `values`
        holds the shaped rewards, for the adapter to pass on. Call it once a step, since it advances `state`.
        `turns` has, for each name, one list a row with a value for each of its turns. Then read `per_turn`.
        """
        rewards = as_numbers("rewards", rewards)
        rows = len(rewards)
        lengths = None if lengths is None else as_lengths(lengths, rows)
        scored = ~rewards.isnan() if lengths is None else ~rewards.isnan() & (lengths > 0)
        refuse_rows(rewards.isinf() & scored, rewards, "reward")
        groups = as_codes("group_ids", group_ids, rows)
        episodes = _episodes(episode_ids, groups, rows)
        if lengths is not None and episodes is not None:
            lengths = torch.zeros_like(lengths).index_add_(0, episodes, lengths)[episodes]
        batch = Batch(
            rewards,
            scored,
            lengths,
            None if truncated is None else as_flags("truncated", truncated, rows),
            {} if columns is None else columns,
            self.response_budget,
            step,
            {} if turns is None else turns,
            episodes,
        )
        if episode_ids is not None and scored.any() and self.turn_readers:
            batch.rewards = batch.turns.with_totals(scored)
        stages = [stage for stage in (*self.parts.shapers, self.parts.estimator) if stage]
        found = estimate(stages, batch, groups, self.parts.advantage_shapers, self.state)
        self.state.update(found.state)
        return found if self.needs_reward else replace(found, values=torch.zeros_like(found.values))

    def weights(
        self,
        lengths: Any,
        group_ids: Iterable[Hashable] | None = None,
        keep: Any = None,
        episode_ids: Iterable[Hashable] | None = None,
    ) -> Tensor:
        """The aggregation as one float64 weight per row. Call it on one whole mini-batch.

        The rows of one episode are weighted as one sequence.
        """
        counts = as_lengths(lengths)
        rows = len(counts)
        groups = None if group_ids is None else as_codes("group_ids", group_ids, rows)
        weights = row_weights(
            self.config.aggregation,
            counts,
            torch.ones(rows, dtype=torch.bool) if keep is None else as_flags("keep", keep, rows),
            groups,
            self.config.length_normalizer or self.response_budget,
            _episodes(episode_ids, groups, rows),
        )
        return weights.to(lengths.device) if isinstance(lengths, Tensor) else weights

    def loss(
        self,
        log_probs: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        mask: Tensor,
        weights: Tensor | None = None,
        ref_log_probs: Tensor | None = None,
        rollout_log_probs: Tensor | None = None,
        entropy: Tensor | None = None,
        columns: Mapping[str, Any] | None = None,
        step: int | None = None,
        teacher_log_probs: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, float]]:
        """The loss of any slice of a mini-batch, and metrics as means over the slice's tokens.

        The slices' losses add up to the mini-batch's. Without `weights`, the slice is the whole mini-batch.
        Each of `columns` is `[rows]` or `[rows, width]`.
        """
        optional = ref_log_probs, rollout_log_probs, entropy, columns, step, teacher_log_probs
        tokens = Tokens(log_probs, old_log_probs, advantages, mask, *optional)
        if weights is None:
            weights = self.weights(tokens.mask.sum(1))
        self._own("loss", self.parts.loss)
        loss = torch.stack(list(self.loss_terms(tokens, weights).values())).sum()
        count = max(int(tokens.mask.sum()), 1)
        return loss, {f"grpo/{name}": total.item() / count for name, total in tokens.reports.items()}

    def loss_terms(self, tokens: Tokens, weights: Tensor, corrections: Tensor | float = 1.0) -> dict[str, Tensor]:
        """The terms that add up to the loss: `pg_loss`, unless the host computes it, and `kl_loss`, if there is one.

        `corrections` are a host's own importance weights, which apply to the policy term alone.
        """
        per_token = {}
        if self.declares("teacher"):
            tokens.report("reverse_kl", tokens.old_log_probs - tokens.teacher_log_probs)
        if self.parts.loss:
            per_token["pg_loss"] = self.policy_term(tokens) * corrections
        if self.parts.kl:
            per_token["kl_loss"] = _per_token(self.parts.kl, tokens)
        return {name: weighted_sum(values, tokens.mask, weights) for name, values in per_token.items()}

    def policy_term(self, tokens: Tokens) -> Tensor:
        """The policy loss per token, weighted for the sampler."""
        return _per_token(self._own("loss", self.parts.loss), tokens) * self.sampler_weight(tokens)

    def sampler_weight(self, tokens: Tokens) -> Tensor | float:
        """The product of min(pi_old / pi_sampler, cap) and the corrections, detached. 1 without any."""
        weight: Tensor | float = 1.0
        if self.rollout_weight_cap:
            weight = (tokens.old_log_probs - tokens.rollout_log_probs).exp().clamp(max=self.rollout_weight_cap)
        for correction in self.parts.corrections:
            weight = weight * _per_token(correction, tokens).detach()
        if isinstance(weight, Tensor):
            tokens.report("rollout_weight", weight)
        if isinstance(weight, Tensor) and self.parts.corrections:
            tokens.report(MASKED_SHARE, weight == 0)
        return weight

    def _own(self, kind: str, part: Bound | None) -> Bound:
        if part is None:
            raise ConfigError(f"grpo.{kind}={getattr(self.config, kind)} is the host's function; only it can run it.")
        return part


def _episodes(episode_ids: Iterable[Hashable] | None, groups: Tensor | None, rows: int) -> Tensor | None:
    """Numbers the episodes. An id need only be unique within its group."""
    if episode_ids is None:
        return None
    codes = as_codes("episode_ids", episode_ids, rows)
    return codes if groups is None else (groups * rows + codes).unique(return_inverse=True)[1]


def weighted_sum(per_token: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
    weights = torch.as_tensor(weights, dtype=per_token.dtype, device=per_token.device)
    if weights.shape != per_token.shape[:1]:
        raise DataError(f"weights has shape {list(weights.shape)} for {len(per_token)} rows.")
    return (torch.where(mask, per_token, 0.0).sum(1) * weights).sum()


def _per_token(loss: Bound, tokens: Tokens) -> Tensor:
    result = loss(tokens)
    if not isinstance(result, Tensor) or result.shape != tokens.mask.shape:
        raise PluginError(f"{loss.name} must return one value per token, of shape {list(tokens.mask.shape)}.")
    return result
