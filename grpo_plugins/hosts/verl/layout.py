"""Spreads the rows of each pass over the data-parallel ranks, with fillers where they do not divide."""

import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import transfer_queue as tq
from omegaconf import DictConfig
from torch import Tensor
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.padding_utils import SYNTHETIC_PADDING_SEQ_LEN, construct_minimal_padding_template
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from grpo_plugins.hosts.verl.settings import ACTOR, get
from grpo_plugins.hosts.verl.stored_rows import StoredRows

# What the engines read. The data set's own columns are slow to move and slice, and stay behind.
MODEL_FIELDS = [
    "input_ids",
    "position_ids",
    "prompts",
    "responses",
    "response_mask",
    "loss_mask",
    "multi_modal_inputs",
    "routed_experts",
]
TOKEN_FIELDS = ["advantages", "old_log_probs", "ref_log_prob", "rollout_log_probs", "rollout_is_weights"]


def rows_multiple(config: DictConfig, role: str) -> int:
    """What a rank's row count must divide by in a pass of the `actor`, `rollout` (old log-probs) or `ref`."""
    dynamic, size = ("use_dynamic_bsz", "ppo_micro_batch_size_per_gpu")
    if role != "actor":
        dynamic, size = ("log_prob_use_dynamic_bsz", "log_prob_micro_batch_size_per_gpu")
    section = config.actor_rollout_ref[role]
    engine = "actor_rollout_ref.ref.megatron" if role == "ref" else f"{ACTOR}.megatron"
    micro_batches = 1
    if (get(config, f"{engine}.virtual_pipeline_model_parallel_size") or 1) > 1:
        micro_batches = get(config, f"{engine}.override_transformer_config.microbatch_group_size_per_vp_stage") or get(
            config, f"{engine}.pipeline_model_parallel_size"
        )
    return micro_batches * (1 if section[dynamic] else section[size])


def deal(lengths: Tensor, ranks: int, multiple: int) -> list[list[int]]:
    """Positions for each rank: equal, non-zero counts and balanced work. Those past `lengths` are fillers."""
    per_rank = max(1, math.ceil(len(lengths) / (ranks * multiple))) * multiple
    if ranks == 1:
        return [list(range(per_rank))]
    padded = torch.cat([lengths, lengths.new_full((per_rank * ranks - len(lengths),), SYNTHETIC_PADDING_SEQ_LEN)])
    return get_seqlen_balanced_partitions(calculate_workload(padded).tolist(), ranks, equal_size=True)


@contextmanager
def laid_out(
    stored: StoredRows, parts: Sequence[Tensor], ranks: int, multiple: int, fields: list[str], eos_token_id: int
) -> Iterator[tuple[KVBatchMeta, list[int]]]:
    """A batch in which every rank has its share of each part, in order, and each part's rows per rank."""
    keys: list[list[str]] = [[] for _ in range(ranks)]
    sizes, fillers = [], []
    uid = f"pad{uuid.uuid4().hex}"
    for rows in parts:
        shares = deal(stored.sequence_lengths[rows], ranks, multiple)
        sizes.append(len(shares[0]))
        new = [f"{uid}_{len(fillers) + number}_0" for number in range(sizes[-1] * ranks - len(rows))]
        fillers += new
        names = stored.keys_of(rows) + new
        for rank, share in enumerate(shares):
            keys[rank] += [names[position] for position in share]

    partition = stored.batch.partition_id
    if fillers:
        example = torch.cat([*parts, torch.zeros(1, dtype=torch.long)])[:1]
        filler = _filler(stored, example, fields, eos_token_id)
        tq.kv_batch_put(fillers, partition, list_of_dict_to_tensordict([filler] * len(fillers)))
    ordered = [key for share in keys for key in share]
    try:
        yield KVBatchMeta(ordered, [{}] * len(ordered), partition, fields), sizes
    finally:
        if fillers:
            tq.kv_clear(fillers, partition)


def _filler(stored: StoredRows, example: Tensor, fields: list[str], eos_token_id: int) -> dict:
    filler, _ = construct_minimal_padding_template(stored.fetch(*fields, rows=example)[0], {}, eos_token_id)
    filler |= {name: torch.zeros(1) for name in TOKEN_FIELDS if name in filler}
    filler |= {"grpo_weight": torch.tensor(0.0), "grpo_temperature": torch.tensor(1.0, dtype=torch.float64)}
    return {name: filler[name] for name in fields if name in filler}
