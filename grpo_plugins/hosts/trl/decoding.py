"""Gives each row of transformers' `generate` its own temperature and seed, and keeps the sampler's log-probs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList

from grpo_plugins.api.draws import Draw
from grpo_plugins.errors import GrpoError


class DrawDecoder:
    def __init__(self, draws: Sequence[Draw], temperature: float, budget: int) -> None:
        # transformers goes on to divide by the run's temperature.
        self._scales = torch.tensor([[temperature / (draw.temperature or temperature)] for draw in draws])
        # A row's own random numbers make its response independent of the batch and of the process that it is in.
        self._chances = torch.from_numpy(np.stack([np.random.default_rng(draw.seed).random(budget) for draw in draws]))
        self._log_probs: list[Tensor] = []

    @contextmanager
    def attached(self, model: Any) -> Iterator[None]:
        """Add this decoder to the model's logits processors.

        TRL passes `generate` no processors, and a caller's would run before top-k and top-p, not after.
        """
        stock = model._get_logits_processor
        model._get_logits_processor = lambda *args, **kwargs: LogitsProcessorList(
            [self._scale, *stock(*args, **kwargs), self._choose]
        )
        try:
            yield
        finally:
            del model._get_logits_processor

    def log_probs(self, responses: Sequence[Sequence[int]]) -> list[np.ndarray]:
        if len(self._log_probs) < max(map(len, responses)):
            raise GrpoError("This model's `generate` bypasses transformers' logits processors, so it cannot be used.")
        rows = torch.cat(self._log_probs, 1).cpu().numpy()
        return [row[: len(response)] for row, response in zip(rows, responses, strict=True)]

    def _scale(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._log_probs:
            exact = torch.float32 if scores.device.type == "mps" else torch.float64
            self._scales, self._chances = self._scales.to(scores), self._chances.to(scores.device, exact)
        return scores * self._scales

    def _choose(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Samples by the inverse of the distribution function, and leaves transformers only that token."""
        probs = scores.softmax(-1)
        cumulative = probs.cumsum(-1, dtype=self._chances.dtype)
        target = self._chances[:, len(self._log_probs), None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, target, right=True).clamp(max=scores.shape[1] - 1)
        self._log_probs.append(probs.gather(1, tokens).log())
        # Passing on the log-prob lets transformers raise on NaN logits, as it would without us.
        return torch.full_like(scores, -math.inf).scatter_(1, tokens, self._log_probs[-1])
