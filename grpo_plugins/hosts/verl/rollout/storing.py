"""Turns an episode's outputs into the rows that verl stores, and puts a group's rows into TransferQueue together.

verl stores each episode by itself, in four round trips. A test compares these rows with verl's own.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
import transfer_queue as tq
from tensordict import NonTensorData
from verl.utils.tensordict_utils import list_of_dict_to_tensordict


class NewRow(NamedTuple):
    key: str
    fields: dict[str, Any]
    tag: dict[str, Any]


def new_row(worker: Any, output: Any, number: int, columns: dict[str, Any]) -> NewRow:
    """The row for an episode's output of this `number`. verl's worker supplies what images need."""
    fields = output.as_dict() | columns
    fields.pop("multi_modal_data", None)
    tokens = torch.cat([fields["prompts"], fields["responses"]])
    media = worker._compute_multi_modal_inputs(output, tokens)
    fields |= {
        "loss_mask": fields["response_mask"],
        "input_ids": tokens,
        "position_ids": worker._compute_position_ids(tokens[None], torch.ones_like(tokens)[None], media)[0],
        "multi_modal_inputs": media,
    }
    tag = {
        "status": "success",
        "prompt_len": len(output.prompt_ids),
        "response_len": len(output.response_ids),
        "seq_len": len(tokens),
        "global_steps": columns["global_steps"],
        **{name: fields["extra_fields"].get(name) for name in ("min_global_steps", "max_global_steps")},
    }
    return NewRow(f"{columns['uid']}_{columns['session_id']}_{number}", fields, tag)


async def store(rows: list[NewRow], partition: str) -> None:
    for batch in batches(rows):
        # Wrapping a value costs more than sending it, and a group's rows have most of theirs in common.
        others = {id(each): each for row in batch for each in row.fields.values() if not torch.is_tensor(each)}
        wrapped = {identity: NonTensorData(value) for identity, value in others.items()}
        fields = [{name: wrapped.get(id(value), value) for name, value in row.fields.items()} for row in batch]
        keys, tags = [row.key for row in batch], [row.tag for row in batch]
        await tq.async_kv_batch_put(keys, partition, list_of_dict_to_tensordict(fields), tags)


def batches(rows: list[NewRow]) -> list[list[NewRow]]:
    """Group the rows that can share a call.

    They have the same fields, and their tensors differ in the first dimension at most.
    """
    alike = defaultdict(list)
    for row in rows:
        shapes = ((name, value.shape[1:] if torch.is_tensor(value) else None) for name, value in row.fields.items())
        alike[frozenset(shapes)].append(row)
    return list(alike.values())
