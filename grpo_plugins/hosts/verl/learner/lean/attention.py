"""Causal attention over packed segments, as a `transformers` attention implementation. It needs no flash-attn."""

import math
from collections import defaultdict
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from grpo_plugins.errors import ConfigError
from grpo_plugins.hosts.verl.learner.lean import ATTENTION
from grpo_plugins.hosts.verl.learner.lean.packing import Segments

# Tensors hash by identity, so every layer of one pass shares an entry.
_segments_of = lru_cache(maxsize=1)(Segments.of_positions)


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    grpo_segments: Segments | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend within each segment. It takes `[1, heads, tokens, size]` and returns `[1, tokens, heads, size]`."""
    segments = grpo_segments or _segments_of(kwargs["position_ids"])
    windowed = max(segments.keys) > (kwargs.get("sliding_window") or math.inf)
    if len(query) > 1 or windowed or any(kwargs.get(name) is not None for name in ("softcap", "s_aux")):
        raise ConfigError(f"{ATTENTION} needs use_remove_padding, and a model with plain causal attention.")
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    if segments.key_index is not None:
        key, value = key.index_select(0, segments.key_index), value.index_select(0, segments.key_index)
    attend = _flash if _has_flash(query) else _segment_by_segment
    return attend(query, key, value, segments, dropout, scaling)[None], None


def _has_flash(query: Tensor) -> bool:
    half = query.dtype in (torch.float16, torch.bfloat16)
    size_fits = query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return query.is_cuda and half and size_fits and torch.cuda.get_device_capability(query.device)[0] >= 8


def _flash(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, dropout: float, scale: float | None
) -> Tensor:
    # With more keys than queries, this kernel aligns the causal mask to the last key, as a shared prefix needs.
    starts, longest = (segments.query_starts, segments.key_starts), (max(segments.queries), max(segments.keys))
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *starts, *longest, dropout, True, False, scale=scale
    )[0]


def _segment_by_segment(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, dropout: float, scale: float | None
) -> Tensor:
    """Attend without the flash kernel, with one call for all the segments of one shape."""
    pieces = query.split(segments.queries), key.split(segments.keys), value.split(segments.keys)
    by_shape = defaultdict(list)
    for number, shape in enumerate(zip(segments.queries, segments.keys, strict=True)):
        by_shape[shape].append(number)
    outputs: dict[int, Tensor] = {}
    for (queries, keys), numbers in by_shape.items():
        mask = None if keys == queries else query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        q, k, v = (torch.stack([states[number] for number in numbers]).transpose(1, 2) for states in pieces)
        output = scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=True)
        outputs |= zip(numbers, output.transpose(1, 2).unbind(), strict=True)
    return torch.cat([outputs[number] for number in range(len(outputs))])


AttentionInterface.register(ATTENTION, packed_attention)
