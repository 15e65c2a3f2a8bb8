"""Packs a micro-batch into one row of tokens, as a tree in which each distinct prefix appears once."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from grpo_plugins.hosts.verl.learner.lean.prefixes import by_prefix


class Segments:
    """Consecutive runs of queries. Each attends causally to its own tokens and to all of an earlier prefix."""

    def __init__(self, queries: list[int], keys: list[int], key_index: Tensor | None, device: torch.device) -> None:
        self.queries, self.keys = queries, keys
        self.key_index = None if key_index is None else key_index.to(device)
        """The tokens that make up each segment's keys, end to end. None if every segment stands alone."""
        self.query_starts, self.key_starts = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device) for lengths in (queries, keys)
        )

    @classmethod
    def of_positions(cls, position_ids: Tensor) -> "Segments":
        """Find the segments of verl's own packing, where a sequence starts wherever the position is 0."""
        positions = position_ids.flatten()
        starts = (positions == 0).nonzero().flatten()
        lengths = starts.diff(append=starts.new_tensor([len(positions)])).tolist()
        return cls(lengths, lengths, None, positions.device)


class PrefixTree:
    """A micro-batch's rows as a tree of tokens.

    Each leaf is a segment. Its queries are the tokens that no earlier leaf has, and its keys are its whole path.

    A row that another one continues, such as an agent's earlier turn, adds no token and no key.
    """

    def __init__(self, rows: list[np.ndarray], device: torch.device) -> None:
        tokens, positions = [], []
        queries: list[int] = []
        leaves: list[np.ndarray] = []
        paths, path, total = [np.arange(0)] * len(rows), np.arange(0), 0
        for branch in by_prefix(rows):
            own = rows[branch.row][branch.shared :]
            path = paths[branch.row] = np.concatenate([path[: branch.shared], total + np.arange(len(own))])
            if branch.continues and leaves:
                queries[-1], leaves[-1] = queries[-1] + len(own), path
            else:
                queries.append(len(own))
                leaves.append(path)
            tokens.append(own)
            positions.append(np.arange(branch.shared, len(path)))
            total += len(own)

        def joined(parts: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(device)

        keys = [len(leaf) for leaf in leaves]
        self.tokens, self.positions = joined(tokens), joined(positions)
        self.segments = Segments(queries, keys, joined(leaves) if keys != queries else None, device)
        self.places = joined(paths)
        """For each token of each row, end to end, its place in the tree."""
