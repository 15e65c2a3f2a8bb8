"""Finds the prefixes that rows have in common: a system message, a group's prompt, an agent's earlier turns."""

from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict


class Branch(NamedTuple):
    row: int
    shared: int
    """How many leading tokens this row shares with the row before it. No earlier row shares more."""
    continues: bool
    """Whether the shared tokens are the whole of the row before it."""


def needed_tokens(batch: TensorDict) -> list[np.ndarray]:
    """Each row's tokens before its last trained one. A filler keeps one, so that no pass is ever empty."""
    rows = []
    for tokens, mask in zip(_unbound(batch["input_ids"]), _unbound(batch["response_mask"]), strict=True):
        trained = mask.nonzero()[0]
        rows.append(tokens[: len(tokens) - len(mask) + trained[-1] if len(trained) else 1])
    return rows


def _unbound(jagged: Any) -> list[np.ndarray]:
    return np.split(jagged.values().cpu().numpy(), jagged.offsets()[1:-1].tolist())


def common_length(first: np.ndarray | list[int], second: np.ndarray | list[int]) -> int:
    """How many leading tokens are the same in both."""
    shorter = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:shorter], second[:shorter]))
    return int(differences[0]) if len(differences) else shorter


def by_prefix(rows: list[np.ndarray]) -> list[Branch]:
    """The rows in the order in which a walk through their tree meets them."""
    branches, before = [], np.arange(0)
    for number in sorted(range(len(rows)), key=lambda number: rows[number].tobytes()):
        row = rows[number]
        shared = common_length(row, before)
        branches.append(Branch(number, shared, shared == len(before)))
        before = row
    return branches


def repeated_share(rows: list[np.ndarray]) -> float:
    """The share of the tokens that a tree saves."""
    return sum(branch.shared for branch in by_prefix(rows)) / sum(map(len, rows))
