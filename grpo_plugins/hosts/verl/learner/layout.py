"""Builds the batch of each pass from the rows as they were dealt, with fillers where the ranks need more."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import transfer_queue as tq
from tensordict import TensorDict
from torch import Tensor
from transfer_queue import KVBatchMeta
from verl.utils.tensordict_utils import list_of_dict_to_tensordict, nested_tensor_from_tensor_list

from grpo_plugins.api.rows import as_codes
from grpo_plugins.hosts.verl.learner.dealing import Limits, RowSizes, deal
from grpo_plugins.hosts.verl.stored_rows import StoredRows

# What the engines read. Every field is moved and sliced row by row, so the rest stay behind.
LEAN_FIELDS = ["input_ids", "response_mask", "loss_mask"]
MODEL_FIELDS = [*LEAN_FIELDS, "position_ids", "prompts", "responses", "multi_modal_inputs", "routed_experts"]
TOKEN_FIELDS = ["advantages", "old_log_probs", "ref_log_prob", "rollout_log_probs", "rollout_is_weights"]
TOKEN_FIELDS += ["teacher_log_probs"]
COLUMN = "grpo_column_"
"""The prefix of a field that holds a column for the loss."""


@contextmanager
def laid_out(
    stored: StoredRows, sizes: RowSizes, parts: Sequence[Tensor], limits: Limits, fields: list[str]
) -> Iterator[tuple[KVBatchMeta, list[int]]]:
    """A batch in which every rank has its share of each part, in order; and how many rows each part gives a rank."""
    keys: list[list[str]] = [[] for _ in range(limits.ranks)]
    original = _shortest_row(stored, parts)
    dealt = [deal(sizes.of(rows), int(sizes.lengths[original]), limits) for rows in parts]
    fillers: list[str] = []
    uid = f"pad{uuid.uuid4().hex}"
    for rows, shares in zip(parts, dealt, strict=True):
        missing = sum(map(len, shares)) - len(rows)
        new = [f"{uid}_{len(fillers) + number}_0" for number in range(missing)]
        fillers += new
        names = stored.keys_of(rows) + new
        for rank, positions in enumerate(shares):
            keys[rank] += [names[position] for position in positions]

    partition = stored.batch.partition_id
    if fillers:
        filler = _filler(stored, original, fields)
        tq.kv_batch_put(fillers, partition, list_of_dict_to_tensordict([filler] * len(fillers)))
    ordered = [key for share in keys for key in share]
    try:
        yield KVBatchMeta(ordered, [{}] * len(ordered), partition, fields), [len(shares[0]) for shares in dealt]
    finally:
        if fillers:
            tq.kv_clear(fillers, partition)


def row_sizes(stored: StoredRows, sharing: bool) -> RowSizes:
    """Return the sizes by which rows are dealt.

    Where no prefix is shared, an episode's turns have no reason to stay together.
    """
    lengths = stored.sequence_lengths
    episodes = (
        as_codes("episodes", zip(stored.uids, stored.draws, strict=True)) if sharing else torch.arange(len(lengths))
    )
    return RowSizes(lengths, lengths - stored.response_lengths, as_codes("groups", stored.uids), episodes)


def _shortest_row(stored: StoredRows, parts: Sequence[Tensor]) -> Tensor:
    """This pass's shortest row, to copy as a filler. Other rows may lack fields such as `old_log_probs`."""
    rows = torch.cat(list(parts))
    if not len(rows):
        rows = torch.arange(len(stored.sequence_lengths))
    return rows[stored.sequence_lengths[rows].argmin(0, keepdim=True)]


def _filler(stored: StoredRows, original: Tensor, fields: list[str]) -> dict:
    """A copy of a real row, with no token to train.

    Made-up text would not do: a rank whose rows have no image skips the vision tower, and the others wait for it there.
    """
    row = stored.fetch(*fields, rows=original)[0]
    no_tokens = torch.zeros_like(row["response_mask"])
    filler = {name: row[name] for name in fields if name in row}
    filler |= {"response_mask": no_tokens, "loss_mask": no_tokens, "grpo_weight": torch.tensor(0.0)}
    filler |= dict.fromkeys(TOKEN_FIELDS, no_tokens.float())
    return {name: filler[name] for name in fields if name in filler}


def restore_position_layout(data: TensorDict) -> None:
    """Make the tokens the jagged dimension of the position ids.

    An mRoPE model's positions are `[4, tokens]` a row, and verl takes the tokens for the jagged dimension.

    PyTorch takes the first one instead whenever the rows that TransferQueue delivers are all of one length.
    """
    positions = data.get("position_ids", None)
    if positions is not None and positions.dim() == 3:
        data["position_ids"] = nested_tensor_from_tensor_list(list(positions.unbind()), ragged_idx=2)
