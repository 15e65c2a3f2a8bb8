"""The columns that a loss reads, as one number per response token."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_plugins.core.estimation import Estimate
from grpo_plugins.core.method import Method
from grpo_plugins.errors import DataError


def loss_columns(
    method: Method, estimate: Estimate, columns: Mapping[str, Sequence[Any]], lengths: Tensor, truncated: Any
) -> dict[str, list[Tensor]]:
    """For each column that a loss declares: a float32 tensor for each row, as long as its response."""
    found = {}
    for name in dict.fromkeys(name for part in method.loss_parts for name in part.traits.columns):
        values = estimate.columns[name] if name in estimate.columns else columns.get(name)
        if values is None:
            raise DataError(f"A loss needs the column {name!r}. No plugin puts it, and no reward or data has it.")
        rows = zip(values, lengths.long().tolist(), truncated, estimate.scored.tolist(), strict=True)
        found[name] = [
            _per_token(f"Row {number} of the column {name!r}", value if scored else 0.0, length, bool(cut))
            for number, (value, length, cut, scored) in enumerate(rows)
        ]
    return found


def _per_token(where: str, value: Any, length: int, truncated: bool) -> Tensor:
    try:
        numbers = torch.as_tensor(value, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError):
        raise DataError(f"{where} must be a number, or a list with one for each token, not {value!r:.60}.") from None
    if not numbers.isfinite().all():
        raise DataError(f"{where} is not finite.")
    if numbers.ndim == 0:
        return numbers.expand(length)
    # A reward function that works from the text does not see the token that ended the response.
    if numbers.shape == (length - 1,) and not truncated:
        return torch.cat([numbers, numbers.new_zeros(1)])
    if numbers.shape != (length,):
        raise DataError(f"{where} has the shape {list(numbers.shape)}, but the response has {length} tokens.")
    return numbers


def rows_with_signal(method: Method, columns: Mapping[str, list[Tensor]], rows: int) -> Tensor:
    """The rows that a column may give a gradient, whatever their advantage."""
    live = torch.zeros(rows, dtype=torch.bool)
    for part in filter(None, (method.parts.loss, method.parts.kl)):  # a correction only scales the policy term
        for name in part.traits.columns if part.traits.signal_columns is None else part.traits.signal_columns:
            live |= torch.tensor([bool(values.any()) for values in columns[name]])
    return live
