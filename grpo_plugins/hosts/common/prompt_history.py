"""A few numbers per prompt, kept across steps by the prompt's content."""

import hashlib
import json
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def content_key(content: Any) -> int:
    """Return a 64-bit key that is the same for equal content in any process, file or row."""
    text = json.dumps(content, sort_keys=True, default=_digest)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _digest(media: Any) -> Any:
    """Return a digest of an image's or an array's values."""
    array = np.asarray(media)
    return str(array.tolist()) if array.dtype == object else hashlib.blake2b(array.tobytes()).hexdigest()


class PromptHistory:
    def __init__(self, width: int, keys: np.ndarray | None = None, values: np.ndarray | None = None) -> None:
        """Start empty, or from what `entries` gave. Values saved at a smaller width get zeros at the end."""
        self._width = width
        if values is not None:
            values = np.pad(values, [(0, 0), (0, width - values.shape[1])])
        self._known = {} if keys is None or values is None else dict(zip(keys.tolist(), values.tolist(), strict=True))
        self._this_step: dict[int, list[float]] = {}

    def read(self, keys: Sequence[int]) -> Tensor:
        known = ChainMap(self._this_step, self._known)
        return torch.tensor([known.get(key, [0.0] * self._width) for key in keys], dtype=torch.float32)

    def write(self, keys: Sequence[int], values: Tensor) -> None:
        self._this_step.update(zip(keys, values.tolist(), strict=True))

    def finish_step(self) -> None:
        """Make this step's writes visible to `entries`.

        Until then a checkpoint holds none, so a failed step leaves no trace.
        """
        written, self._this_step = self._this_step, {}
        self._known.update(written)

    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        values = np.array(list(self._known.values()), np.float32).reshape(-1, self._width)
        return np.fromiter(self._known, np.uint64), values
