"""What a reward worker is sent for one episode. verl pickles five tensors; lists cost far less of a CPU."""

from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence
from verl.protocol import DataProto


class RewardRequest(NamedTuple):
    """One episode to score. Each list has an entry for each of its outputs."""

    prompts: list[list[int]]
    responses: list[list[int]]
    response_masks: list[list[int]]
    turns: list[int]
    extra_fields: list[dict[str, Any]]
    row: dict[str, Any]

    @classmethod
    def of(cls, outputs: list[Any], row: dict[str, Any]) -> "RewardRequest":
        names = ("prompt_ids", "response_ids", "response_mask", "num_turns", "extra_fields")
        prompts, responses, masks, turns, extra = ([getattr(output, name) for output in outputs] for name in names)
        row = {name: value.numpy() if isinstance(value, torch.Tensor) else value for name, value in row.items()}
        return cls(prompts, responses, masks, turns, extra, row)

    def as_data(self) -> DataProto:
        """What verl's reward managers take, and `response_mask`. Positions are those of text, even beside images."""
        sequences = [prompt + response for prompt, response in zip(self.prompts, self.responses, strict=True)]
        lists = {
            "prompts": self.prompts,
            "responses": self.responses,
            "response_mask": self.response_masks,
            "input_ids": sequences,
        }
        tensors = {name: [torch.tensor(ids, dtype=torch.int64) for ids in rows] for name, rows in lists.items()}
        tensors["attention_mask"] = [torch.ones_like(ids) for ids in tensors["input_ids"]]
        tensors["position_ids"] = [torch.arange(len(ids)) for ids in sequences]
        columns = {name: np.array([value] * len(sequences)) for name, value in self.row.items()} | {
            "__num_turns__": np.array(self.turns),
            "tool_extra_fields": np.array(self.extra_fields, dtype=object),
            "prompt_len": np.array([len(ids) for ids in self.prompts]),
            "response_len": np.array([len(ids) for ids in self.responses]),
        }
        padded = {name: pad_sequence(rows, batch_first=True) for name, rows in tensors.items()}
        return DataProto(TensorDict(padded, batch_size=len(sequences)), columns)
