"""Lays a mini-batch out over TRL's accumulation steps and processes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl.trainer.utils import pad

from grpo_plugins.hosts.trl.rollout import Response

IGNORED = -100


def split_into_steps(rows: Tensor, lengths: Tensor, steps: int, rows_per_step: int) -> list[Tensor]:
    """Split rows into as few accumulation steps as they need, and at least one.

    They go by length, so that little is padding.
    """
    needed = min(max(math.ceil(len(rows) / rows_per_step), 1), steps)
    return list(rows[lengths[rows].argsort(descending=True, stable=True)].tensor_split(needed))


@dataclass
class MicroBatch:
    """The rows of one forward pass.

    Each prompt and response is one right-padded row, so that no position depends on the other rows.

    The tensors of log-probs are `[rows, width - 1]`: entry i is for token i + 1.
    """

    input_ids: Tensor
    attention_mask: Tensor
    mask: Tensor
    advantages: Tensor
    weights: Tensor
    rollout_log_probs: Tensor
    columns: dict[str, Tensor]
    old_log_probs: Tensor | None = None
    """The old policy's log-probs, or None if the weights have not changed since the rollout."""
    ref_log_probs: Tensor | None = None
    teacher_log_probs: Tensor | None = None

    @classmethod
    def of(
        cls,
        responses: Sequence[Response],
        advantages: Tensor,
        weights: Tensor,
        columns: dict[str, list[Tensor]],
        pad_id: int,
        multiple: int | None,
        device: torch.device,
    ) -> "MicroBatch":
        """Build a micro-batch. With no responses it is one masked row, since every process must run each pass."""
        if not responses:
            advantages = weights = torch.zeros(1)
        filler = (np.array([pad_id] * 2), np.zeros(0), np.zeros(0))
        parts = [(response.prompt_ids, response.ids, response.log_probs) for response in responses] or [filler]

        def padded(rows: list[np.ndarray], dtype: torch.dtype, value: int = 0) -> Tensor:
            tensors = [torch.tensor(row, dtype=dtype) for row in rows]
            return pad(tensors, padding_value=value, pad_to_multiple_of=multiple).to(device)

        sequences = [np.concatenate([prompt, ids]) for prompt, ids, _ in parts]
        mask = [np.arange(len(prompt) + len(ids)) >= len(prompt) for prompt, ids, _ in parts]

        def after_the_prompt(rows: Sequence[Any]) -> Tensor:
            whole = [
                np.concatenate([np.zeros(len(prompt)), row]) for (prompt, _, _), row in zip(parts, rows, strict=True)
            ]
            return padded(whole, torch.float32)[:, 1:]

        return cls(
            input_ids=padded(sequences, torch.long, pad_id),
            attention_mask=padded([np.ones(len(sequence)) for sequence in sequences], torch.long),
            mask=padded(mask, torch.bool)[:, 1:],
            advantages=advantages.float().to(device),
            weights=weights.float().to(device),
            rollout_log_probs=after_the_prompt([log_probs for _, _, log_probs in parts]),
            columns={name: after_the_prompt(rows or [np.zeros(0)]) for name, rows in columns.items()},
        )

    def score(self, model: Any) -> Any:
        """Run the model, and return the `log_probs` and `entropy` of the head that TRL has added to it."""
        labels = self.input_ids.clone()
        labels[:, 1:].masked_fill_(~self.mask, IGNORED)
        return model(input_ids=self.input_ids, attention_mask=self.attention_mask, labels=labels, fused_lm_head=True)
