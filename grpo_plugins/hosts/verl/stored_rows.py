"""One value per row, read from the rollouts that verl keeps in TransferQueue."""

import uuid
from collections.abc import Sequence
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from torch import Tensor
from transfer_queue import KVBatchMeta

from grpo_plugins.hosts.common.outcomes import Columns, column_of


def ordered_uid(step: int, position: int) -> str:
    """A uid that sorts by the prompt's place in the data. verl's own are random, and give no repeatable order."""
    return f"{step:09d}-{position:09d}-{uuid.uuid4().hex}"


def split_key(key: str) -> tuple[str, int, int]:
    """The prompt's uid, the draw's number and the output's number."""
    uid, draw, output = key.rsplit("_", 2)
    return uid, int(draw), int(output)


def row_sums(nested: Any) -> Tensor:
    return torch.segment_reduce(nested.values().double(), "sum", offsets=nested.offsets())


class StoredRows:
    """A step's rows, in the order of the data."""

    def __init__(self, batch: KVBatchMeta, tokenizer: Any = None) -> None:
        """Sort a batch's rows. With a tokenizer, the columns `ground_truth` and `response_text` exist too."""
        self._tokenizer = tokenizer
        keys = [split_key(key) for key in batch.keys]
        batch.reorder(sorted(range(len(keys)), key=keys.__getitem__))
        self.batch = batch
        self.uids, self.draws, _ = zip(*sorted(keys), strict=True)
        self.response_lengths = torch.tensor([tag["response_len"] for tag in batch.tags])
        self.sequence_lengths = torch.tensor([tag["seq_len"] for tag in batch.tags])

    def keys_of(self, rows: Tensor) -> list[str]:
        return [self.batch.keys[row] for row in rows.tolist()]

    def fetch(self, *fields: str, rows: Tensor | None = None) -> TensorDict:
        """Read these fields of the rows. A field that some row lacks is left out."""
        keys = self.batch.keys if rows is None else self.keys_of(rows)
        # TransferQueue refuses a request in which no field exists.
        return tq.kv_batch_get(keys, self.batch.partition_id, [*fields, "grpo_wording"])

    def store(self, rows: Tensor | None = None, **fields: Tensor) -> None:
        keys = self.batch.keys if rows is None else self.keys_of(rows)
        tq.kv_batch_put(keys, self.batch.partition_id, TensorDict(fields, batch_size=len(keys)))

    def per_token(self, values: Tensor, rows: Tensor | None = None) -> Tensor:
        """One value per row, repeated over the row's response."""
        lengths = self.response_lengths if rows is None else self.response_lengths[rows]
        return torch.nested.nested_tensor_from_jagged(
            values.float().repeat_interleave(lengths), torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        )

    def own_lengths(self) -> Tensor:
        """The tokens that the model sampled. Rejection edits `response_mask`, but leaves this copy of it."""
        return row_sums(self.fetch("loss_mask")["loss_mask"]).long()

    def truncated(self, budget: int, end_tokens: Sequence[int]) -> Tensor:
        """Mark the responses that were cut off: at the budget, and not ended by the model with its last token."""
        full = self.response_lengths >= budget
        if full.any():
            data = self.fetch("responses", "loss_mask", rows=full.nonzero().flatten())
            last, own = (data[name].values()[data[name].offsets()[1:] - 1] for name in ("responses", "loss_mask"))
            full[full.clone()] = ~(torch.isin(last, torch.tensor(end_tokens, dtype=last.dtype)) & own.bool())
        return full

    def columns(self) -> Columns:
        reported = [extra.get("reward_extra_info") or {} for extra in self.fetch("extra_fields")["extra_fields"]]
        return Columns(reported, self._data_column)

    def _data_column(self, name: str) -> Any:
        data = self.fetch(name)
        if name not in data:
            return None if self._tokenizer is None else self._text_column(name)
        return data[name] if isinstance(data[name], Tensor) else list(data[name])

    def _text_column(self, name: str) -> list[str] | None:
        if name == "ground_truth" and (answers := column_of(self._data_column("reward_model") or [], name)):
            return ["" if answer is None else str(answer) for answer in answers]
        if name == "response_text":
            data = self.fetch("responses", "loss_mask")
            pairs = zip(data["responses"].unbind(), data["loss_mask"].unbind(), strict=True)
            own_tokens = [tokens[mask.bool()].tolist() for tokens, mask in pairs]
            return self._tokenizer.batch_decode(own_tokens, skip_special_tokens=True)
        return None
