"""Decides which data-parallel rank runs each row of a pass, keeping together the rows that share a prefix."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from omegaconf import DictConfig
from torch import Tensor
from torch.nn.functional import pad
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

from grpo_plugins.hosts.verl.settings import ACTOR, get


def data_parallel_size(workers: Any, mesh: str) -> int:
    return max(info.dp_rank for info in workers._query_dispatch_info(mesh)) + 1


@dataclass(frozen=True)
class Limits:
    """What the engine needs of the rows that one pass gives it."""

    ranks: int
    multiple: int
    """The number by which each rank's row count must be divisible."""
    largest_block: int
    """How many episodes it may pay to keep together, since they share a prompt."""

    @classmethod
    def of(cls, config: DictConfig, role: str, ranks: int, largest_block: int) -> "Limits":
        """Return the limits for a pass of the `actor`, of the `rollout` (old log-probs) or of the `ref`."""
        section, prefix = config.actor_rollout_ref[role], "ppo" if role == "actor" else "log_prob"
        dynamic = section.use_dynamic_bsz if role == "actor" else section.log_prob_use_dynamic_bsz
        megatron = "actor_rollout_ref.ref.megatron" if role == "ref" else f"{ACTOR}.megatron"
        micro_batches = 1
        if (get(config, f"{megatron}.virtual_pipeline_model_parallel_size") or 1) > 1:
            group = get(config, f"{megatron}.override_transformer_config.microbatch_group_size_per_vp_stage")
            micro_batches = group or get(config, f"{megatron}.pipeline_model_parallel_size")
        rows = 1 if dynamic else section[f"{prefix}_micro_batch_size_per_gpu"]
        return cls(ranks, micro_batches * rows, largest_block)


class RowSizes(NamedTuple):
    lengths: Tensor
    prompt_lengths: Tensor
    groups: Tensor
    episodes: Tensor
    """Each row's episode number. Consecutive rows of an episode have the same one if its turns share their tokens."""

    def of(self, rows: Tensor) -> "RowSizes":
        return RowSizes(*(column[rows] for column in self))


class _Blocks(NamedTuple):
    episodes: Tensor
    """`[blocks, episodes in a block]`. Numbers past the last episode are fillers."""
    lengths: Tensor
    """The length of each episode in `episodes`."""
    tokens: Tensor
    """What each block runs, with each of its prompts counted once."""


def deal(rows: RowSizes, filler_length: int, limits: Limits) -> list[list[int]]:
    """Return each rank's positions in `rows`: as many on each, with balanced work.

    Positions past the end are fillers.
    """
    count = len(rows.lengths)
    shares = [list(range(count))]
    if limits.ranks > 1:
        episodes, members = _as_episodes(rows)
        shares = [
            [row for episode in share if episode < len(members) for row in members[episode]]
            for share in _deal_episodes(episodes, filler_length, limits)
        ]
    size = max(math.ceil(max(map(len, shares)) / limits.multiple), 1) * limits.multiple
    fillers = itertools.count(count)
    return [share + list(itertools.islice(fillers, size - len(share))) for share in shares]


def _as_episodes(rows: RowSizes) -> tuple[RowSizes, list[range]]:
    """Join each run of turns that build on each other into one row.

    Return their sizes in distinct tokens, and the rows that each stands for.

    Lengths tell what a turn builds on. Where they mislead, only the balance suffers.
    """
    lengths, prompts = rows.lengths, rows.prompt_lengths
    builds_on = torch.zeros_like(lengths, dtype=torch.bool)
    builds_on[1:] = (rows.episodes.diff() == 0) & (prompts.diff() > 0)
    # A chat template may leave the last response out of the next prompt.
    held = torch.where(prompts >= lengths.roll(1), lengths.roll(1), prompts.roll(1))
    firsts = (~builds_on).nonzero().flatten()
    distinct = torch.zeros_like(firsts).index_add_(0, (~builds_on).cumsum(0) - 1, lengths - held * builds_on)
    members = [range(*bounds) for bounds in itertools.pairwise([*firsts.tolist(), len(lengths)])]
    return rows.of(firsts)._replace(lengths=distinct), members


def _deal_episodes(episodes: RowSizes, filler_length: int, limits: Limits) -> list[list[int]]:
    """Deal episodes to the ranks in blocks.

    The block size is the one that leaves the busiest rank least to run, among the divisors of a group and the powers of
    two.
    """
    largest = limits.largest_block
    sizes = [size for size in range(1, largest + 1) if largest % size == 0 or size.bit_count() == 1]
    options = [_blocks(episodes, filler_length, size, limits) for size in sizes]
    blocks = min(options, key=lambda each: _slowest_rank(each.tokens, limits.ranks))
    # Attention costs the same with a shared prompt, and the rest of the model goes by the tokens that run.
    work = calculate_workload(blocks.lengths).sum(1) * blocks.tokens // blocks.lengths.sum(1)
    partitions = get_seqlen_balanced_partitions(work.tolist(), limits.ranks, equal_size=True)
    return [blocks.episodes[partition].flatten().tolist() for partition in partitions]


def _blocks(episodes: RowSizes, filler_length: int, size: int, limits: Limits) -> _Blocks:
    """Cut the episodes into blocks.

    Each prompt's whole blocks come first, then the episodes left over, then fillers until every rank has as many.
    """
    count = len(episodes.lengths)
    # A group's episodes are taken to share their prompt if it has one length, as it has unless they were reworded.
    new_prompt = torch.ones(count, dtype=torch.bool)
    new_prompt[1:] = (episodes.groups.diff() != 0) | (episodes.prompt_lengths.diff() != 0)
    prompt = new_prompt.cumsum(0) - 1
    sizes = prompt.bincount()
    place_in_prompt = torch.arange(count) - (sizes.cumsum(0) - sizes)[prompt]
    left_over = place_in_prompt >= (sizes - sizes % size)[prompt]
    unit = limits.ranks * math.lcm(size, limits.multiple)
    fillers = max(math.ceil(count / unit), 1) * unit - count
    order = torch.cat([left_over.argsort(stable=True), count + torch.arange(fillers)]).view(-1, size)

    lengths = pad(episodes.lengths, (0, fillers), value=filler_length)[order]
    prompt_lengths, prompts = (pad(column, (0, fillers))[order] for column in (episodes.prompt_lengths, prompt))
    shared = prompt_lengths[:, 1:] * (prompts.diff() == 0)
    return _Blocks(order, lengths, lengths.sum(1) - shared.sum(1))


def _slowest_rank(tokens: Tensor, ranks: int) -> float:
    """About what the busiest rank runs: an even share, and what its largest block has beyond the mean."""
    return float(tokens.sum() / ranks + (tokens.max() - tokens.double().mean()) * (1 - 1 / ranks))
