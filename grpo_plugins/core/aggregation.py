"""Aggregations as one weight per row: loss = sum over rows of weight x (sum of the row's token losses).

The weights are fixed over a whole mini-batch, so any split into micro-batches or ranks gives the same gradient.
"""

from typing import Literal

import torch
from torch import Tensor

from grpo_plugins.errors import ConfigError, DataError

Aggregation = Literal[
    "token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm", "prompt-mean"
]


def row_weights(
    aggregation: Aggregation,
    lengths: Tensor,
    keep: Tensor,
    groups: Tensor | None,
    normalizer: float | None,
    episodes: Tensor | None = None,
) -> Tensor:
    """Return each row's weight in the loss.

    Rows outside `keep` leave every denominator. A kept row of length 0 still counts in a mean over sequences.

    A sequence is an episode, so that it weighs the same whether it is stored as one row or as several.
    """
    lengths = lengths.double() * keep
    episodes = torch.arange(len(lengths)) if episodes is None else episodes
    sequences = torch.tensor(len(episodes[keep].unique()), dtype=torch.float64)
    match aggregation:
        case "token-mean":
            divisor = lengths.sum()
        case "token-sum":
            divisor = torch.ones_like(sequences)
        case "seq-mean-token-mean":
            divisor = sequences * torch.zeros_like(lengths).index_add_(0, episodes, lengths)[episodes]
        case "seq-mean-token-sum":
            divisor = sequences
        case "seq-mean-token-sum-norm":
            if normalizer is None:
                raise ConfigError("seq-mean-token-sum-norm needs grpo.length_normalizer or a response_budget.")
            divisor = sequences * normalizer
        case "prompt-mean":
            if groups is None:
                raise DataError("prompt-mean needs group_ids: pass weights=method.weights(lengths, group_ids).")
            tokens = torch.zeros_like(lengths).index_add_(0, groups, lengths)
            divisor = len(groups[keep].unique()) * tokens[groups]
    return torch.where(lengths > 0, 1 / divisor, 0.0)
