"""A KV cache that rows can join and leave, and an attention for it. Neither copies the cache for each token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION = "grpo_decoding"
SPARE_TOKENS = 32


class RoomyLayer(DynamicLayer):
    """One layer's cache.

    `keys` and `values` are `[rows, heads, tokens, size]`: views of tensors that have room for more tokens.
    """

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys, self.values = keys, values
        self._stores = [keys, values]

    @classmethod
    def joined(cls, layers: list[Any], width: int) -> "RoomyLayer":
        """Join layers into one. Each is padded on the left, or loses the columns there that none of its rows uses."""

        def stacked(parts: list[Tensor]) -> Tensor:
            return torch.cat([pad(part, (0, 0, width - part.shape[2], 0)) for part in parts])

        return cls(stacked([layer.keys for layer in layers]), stacked([layer.values for layer in layers]))

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, stop = self.keys.shape[2], self.keys.shape[2] + keys.shape[2]
        if stop > self._stores[0].shape[2]:
            self._stores = [pad(held, (0, 0, 0, stop - start + SPARE_TOKENS)) for held in (self.keys, self.values)]
        self.keys, self.values = (store[: len(keys), :, :stop] for store in self._stores)
        self.keys[:, :, start:], self.values[:, :, start:] = keys, values
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        """Keeps these rows, which are no more than it has. Only those that change their place are copied."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero().flatten()
        for held in (self.keys, self.values):
            held[moved] = held[rows[moved]]
        self.keys, self.values = self.keys[: len(rows)], self.values[: len(rows)]


def decoding_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Attend over the cache.

    For one new token, the heads that share a key head go in as its several queries. `sdpa` would copy the keys.
    """
    rows, heads, tokens, size = query.shape
    if tokens > 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    grouped = query.reshape(rows, key.shape[1], -1, size)
    output = scaled_dot_product_attention(grouped, key, value, attention_mask, scale=kwargs.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(ATTENTION, decoding_attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
