"""Groups the rows that ask the same question, and holds out whole groups for validation."""

import hashlib
from array import array

import numpy as np
import pyarrow as pa

from grpo_plugins.data.text import plain_text
from grpo_plugins.errors import DataError


class QuestionSplit:
    """Divides the rows between training and validation.

    Questions are ranked by a seeded hash, so the split does not depend on the order of the rows.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._hashes = array("Q")
        self._first: dict[int, tuple[str, int]] = {}

    def add(self, question: str, ground_truth: str, place: str) -> tuple[str, bool] | None:
        """Note a row.

        If its question is a repeat, return where it first stood, and whether the ground truth is the same.
        """
        plain = " ".join(plain_text(question).casefold().split())
        key = int.from_bytes(hashlib.blake2b(f"{self._seed} {plain}".encode(), digest_size=8).digest())
        self._hashes.append(key)
        if first := self._first.get(key):
            return first[0], first[1] == hash(ground_truth)
        self._first[key] = place, hash(ground_truth)
        return None

    def divide(self, batches: list[pa.RecordBatch], fraction: float) -> tuple[pa.Table, pa.Table]:
        """The training and validation rows. Empties `batches` as it goes, so that the data is never held twice."""
        held_out = self._held_out(fraction)
        train, val = [], []
        while batches:
            batch = batches.pop(0)
            mask, held_out = np.split(held_out, [len(batch)])
            train.append(batch.filter(~mask))
            val.append(batch.filter(mask))
        return pa.Table.from_batches(train), pa.Table.from_batches(val)

    def _held_out(self, fraction: float) -> np.ndarray:
        """A mask over the rows that leaves at least one question on each side."""
        hashes = np.asarray(self._hashes)
        questions = np.unique(hashes)
        if len(questions) < 2:
            raise DataError("A validation split needs two different questions. Pass --val-fraction 0 to go without.")
        count = min(max(round(fraction * len(questions)), 1), len(questions) - 1)
        return hashes < questions[count]
