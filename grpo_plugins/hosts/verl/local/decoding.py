"""Continuous batching with a KV cache, where each request has its own sampling parameters and seed.

transformers' own has one seed for all requests, so a response would depend on those beside it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, DynamicLayer, TopKLogitsWarper, TopPLogitsWarper

from grpo_plugins.hosts.verl.local.kv_cache import ATTENTION, RoomyLayer


@dataclass
class Generation:
    prompt: Sequence[int]
    max_tokens: int
    seed: int
    temperature: float = 1.0
    """The sampling temperature. 0 is greedy."""
    top_p: float = 1.0
    top_k: int = -1
    stop_tokens: frozenset[int] = frozenset()
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """Each token's log-prob after temperature, top-k and top-p, like vLLM's `processed_logprobs`.

    Unscaled when greedy.
    """

    @property
    def finished(self) -> bool:
        return len(self.tokens) >= self.max_tokens or not self.stop_tokens.isdisjoint(self.tokens[-1:])

    @cached_property
    def uniforms(self) -> list[float]:
        """One random number for each token, from the request's own seed."""
        generator = torch.Generator().manual_seed(self.seed)
        return torch.rand(self.max_tokens, dtype=torch.float64, generator=generator).tolist()


@dataclass
class _Batch:
    """Unfinished requests. The cache holds all but the last token of each, padded on the left."""

    requests: list[Generation]
    cache: Any
    mask: Tensor


class Decoder:
    """Fills in each request's tokens and log-probs. Apart from rounding, they do not depend on the other requests."""

    def __init__(self, model: Any) -> None:
        self._model = model
        if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
            model.set_attn_implementation(ATTENTION)
        self._batch: _Batch | None = None
        # A sliding window's or a recurrent layer's cache cannot be padded, so such a model finishes a batch first.
        self._can_join = all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)

    def room(self, limit: int) -> int:
        """How many requests the next call of `advance` may add."""
        if self._batch is None:
            return limit
        return limit - len(self._batch.requests) if self._can_join else 0

    @torch.inference_mode()
    # Not cuDNN's kernel, which is planned anew for every shape, and so for every token.
    @sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    def advance(self, newcomers: Sequence[Generation] = ()) -> None:
        """Generate one more token for every unfinished request."""
        # Prompts of like length are read together, so that at most half of the work is padding.
        by_length = defaultdict(list)
        for request in newcomers:
            by_length[len(request.prompt).bit_length() if self._can_join else 0].append(request)
        batches = [self._go_on(self._batch)] if self._batch else []
        batches += map(self._start, by_length.values())
        going = [batch for batch in batches if batch]
        self._batch = _joined(going) if going and newcomers and self._can_join else next(iter(going), None)

    def _start(self, requests: list[Generation]) -> _Batch | None:
        """Start new requests, reading each distinct prompt once."""
        prompts: dict[tuple[int, ...], int] = {}
        rows = [prompts.setdefault(tuple(request.prompt), len(prompts)) for request in requests]
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, "left").to(self._model.device)
        return self._run(_Batch(requests, None, ids >= 0), ids.clamp(min=0), rows)

    def _go_on(self, batch: _Batch) -> _Batch | None:
        ids = torch.tensor([request.tokens[-1:] for request in batch.requests], device=self._model.device)
        batch.mask = pad(batch.mask, (0, 1), value=True)
        return self._run(batch, ids, list(range(len(ids))))

    def _run(self, batch: _Batch, ids: Tensor, rows: list[int]) -> _Batch | None:
        """Sample a token for each request, and return those that go on, each with a row of its own.

        `rows` has each request's row of `ids`.
        """
        output = self._model(
            input_ids=ids,
            attention_mask=batch.mask,
            position_ids=(batch.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            past_key_values=batch.cache,
            use_cache=True,
            logits_to_keep=1,
        )
        uniforms = [request.uniforms[len(request.tokens)] for request in batch.requests]
        noise = torch.tensor(uniforms, dtype=torch.float64, device=ids.device)
        tokens, log_probs = _sample(output.logits[rows, -1], batch.requests, noise)
        for request, token, log_prob in zip(batch.requests, tokens.tolist(), log_probs.tolist(), strict=True):
            request.tokens.append(token)
            request.log_probs.append(log_prob)

        going = _closed_up(batch.requests)
        if not going:
            return None
        cache, mask, kept = output.past_key_values, batch.mask, [rows[number] for number in going]
        if kept != list(range(len(ids))):
            cache.reorder_cache(torch.tensor(kept, device=ids.device))
            mask = mask[kept]
        return _Batch([batch.requests[number] for number in going], cache, mask)


def _closed_up(requests: list[Generation]) -> list[int]:
    """The numbers of the unfinished requests. The last ones fill the gaps, so that the others keep their places."""
    going = [number for number, request in enumerate(requests) if not request.finished]
    return [going.pop() if request.finished else number for number, request in enumerate(requests[: len(going)])]


def _joined(batches: list[_Batch]) -> _Batch:
    """Join batches into one, as wide as its longest request."""
    width, cache = max(int(batch.mask.sum(1).max()) for batch in batches), batches[0].cache
    by_depth = zip(*(batch.cache.layers for batch in batches), strict=True)
    cache.layers = [RoomyLayer.joined(list(layers), width) for layers in by_depth]
    mask = torch.cat([pad(batch.mask, (width - batch.mask.shape[1], 0)) for batch in batches])
    return _Batch([request for batch in batches for request in batch.requests], cache, mask)


def _sample(logits: Tensor, requests: Sequence[Generation], uniforms: Tensor) -> tuple[Tensor, Tensor]:
    temperatures = torch.tensor([request.temperature for request in requests], device=logits.device)
    logits = logits.float() / torch.where(temperatures > 0, temperatures, 1.0)[:, None]
    filters = [(request.top_k, request.top_p) if request.temperature > 0 else None for request in requests]
    for top_k, top_p in {pair for pair in filters if pair}:
        warpers = [TopKLogitsWarper(top_k)] if top_k > 0 else []
        warpers += [TopPLogitsWarper(top_p)] if top_p < 1 else []
        for warper in warpers:
            rows = [row for row, pair in enumerate(filters) if pair == (top_k, top_p)]
            logits[rows] = warper(None, logits[rows])

    log_probs = logits.log_softmax(-1)
    # Inverse-CDF sampling, since `multinomial` takes one generator for the whole batch.
    cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise FloatingPointError("The model's logits are not finite.")
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)[:, 0]
    tokens = torch.where(temperatures > 0, drawn, log_probs.argmax(-1))
    return tokens, log_probs.gather(1, tokens[:, None])[:, 0]
