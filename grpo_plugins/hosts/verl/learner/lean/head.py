"""Log-probs and entropy straight from hidden states, for little more than the LM head's three matrix products."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

CHUNK_LOGITS = 1 << 30
"""The most logits in one matrix product."""
UNCOMPILED_LOGITS = 1 << 25
"""The most logits in one uncompiled softmax, which makes several float32 copies of them."""
CPU_LOGITS = 1 << 17
"""The most logits in one softmax on a CPU, where its copies should stay in the cache."""
HALF_PRECISION_CHUNKS = 3
"""The most chunks whose weight gradients are summed in half precision.

Each addition rounds again, so more are summed in float32.
"""


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    """Return the logits in float32, under Gemma's soft cap if the model has one."""
    return logits.float() if cap is None else (logits.float() / cap).tanh() * cap


def _statistics(logits: Tensor, cap: float | None, labels: Tensor, scales: Tensor, with_entropy: bool) -> Tensor:
    """`[3, tokens]`: the label's log-prob, the entropy and the log of the normaliser."""
    scaled = _capped(logits, cap) * scales[:, None]
    top = scaled.amax(1)
    shifted = scaled - top[:, None]
    exponentials = shifted.exp()
    total = exponentials.sum(1)
    normalizer = top + total.log()
    entropy = total.log() - (exponentials * shifted).sum(1) / total if with_entropy else torch.zeros_like(top)
    held = labels.clamp(0, logits.shape[1] - 1)  # a label may be in another rank's part of the vocabulary
    log_probs = _capped(logits.gather(1, held[:, None])[:, 0], cap) * scales - top - total.log()
    return torch.stack([log_probs, entropy, normalizer])


def _over_all_parts(statistics: Tensor, has_label: Tensor, group: Any) -> Tensor:
    """The whole vocabulary's statistics, from those of each rank's part of it."""
    mine = torch.cat([statistics, has_label[None]])
    parts = [torch.empty_like(mine) for _ in range(group.size())]
    torch.distributed.all_gather(parts, mine, group)
    log_probs, entropies, normalizers, has_label = torch.stack(parts, 1)
    log_shares = normalizers.log_softmax(0)
    entropy = (log_shares.exp() * (entropies - log_shares)).sum(0)
    return torch.stack([((log_probs + log_shares) * has_label).sum(0), entropy, normalizers.logsumexp(0)])


def _overwrite_with_gradient(
    logits: Tensor,
    cap: float | None,
    labels: Tensor,
    scales: Tensor,
    statistics: Tensor,
    d_log_probs: Tensor,
    d_entropy: Tensor | None,
) -> None:
    _, entropy, normalizer = statistics
    capped = _capped(logits, cap)
    log_probs = capped * scales[:, None] - normalizer[:, None]
    upstream = (d_log_probs * scales)[:, None]
    factor = upstream
    if d_entropy is not None:
        factor = factor + (d_entropy * scales)[:, None] * (log_probs + entropy[:, None])
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = is_label * upstream - log_probs.exp() * factor
    logits.copy_(gradient if cap is None else gradient * (1 - (capped / cap).square()))


@cache
def _kernel(function: Callable, compiled: bool) -> Callable:
    return torch.compile(function, dynamic=True) if compiled else function


class Head:
    """What to compute at each of the tokens that reach the head.

    A plain object, so that FSDP does not cast its tensors to the model's precision.
    """

    def __init__(
        self, labels: Tensor, temperatures: Tensor, entropy: bool, compiled: bool, frugal: bool, group: Any = None
    ) -> None:
        """Hold what the head needs.

        `group` is the ranks that each hold an equal part of the vocabulary, if it is split.
        """
        self.group = group if group is not None and group.size() > 1 else None
        self.labels, self.scales = labels, 1 / temperatures.float()
        self.entropy, self.compiled = entropy, compiled
        self.frugal = frugal
        """Whether to recompute the logits in the backward pass, unless they fit in memory with ease."""

    def __call__(self, hidden: Tensor, weight: Tensor, cap: float | None = None) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        size = len(hidden) * len(weight) * dtype.itemsize
        keep_logits = torch.is_grad_enabled() and not (self.frugal and 4 * size > _free_bytes(hidden.device))
        with torch.autocast(device, enabled=False):
            return _HeadFunction.apply(hidden.to(dtype), weight.to(dtype), self, cap, keep_logits)

    def chunks(self, vocabulary: int) -> list[slice]:
        """The tokens of each matrix product."""
        return _slices(len(self.labels), CHUNK_LOGITS // vocabulary)

    def pieces(self, chunk: slice, logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The tokens and the logits of each of a chunk's kernel calls."""
        if self.compiled:
            yield chunk, logits
            return
        most = CPU_LOGITS if logits.is_cpu else UNCOMPILED_LOGITS
        for piece in _slices(len(logits), max(most // logits.shape[1], 1)):
            yield slice(chunk.start + piece.start, chunk.start + piece.stop), logits[piece]


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


class _HeadFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, head: Head, cap: float | None, keep_logits: bool
    ) -> tuple[Tensor, Tensor]:
        statistics = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        ctx.logits = []
        labels = ctx.labels = head.labels - len(weight) * head.group.rank() if head.group else head.labels
        kernel = _kernel(_statistics, head.compiled)
        for chunk in head.chunks(len(weight)):
            logits = hidden[chunk] @ weight.T
            for at, piece in head.pieces(chunk, logits):
                statistics[:, at] = kernel(piece, cap, labels[at].clone(), head.scales[at].clone(), head.entropy)
            if keep_logits:
                ctx.logits.append(logits)
        if head.group and len(labels):
            statistics = _over_all_parts(statistics, (labels >= 0) & (labels < len(weight)), head.group)
        ctx.head, ctx.cap = head, cap
        ctx.save_for_backward(hidden, weight, statistics)
        ctx.set_materialize_grads(False)
        return statistics[0].clone(), statistics[1].clone()

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor | None, d_entropy: Tensor | None) -> tuple:
        hidden, weight, statistics = ctx.saved_tensors
        head = ctx.head
        d_log_probs = torch.zeros_like(statistics[0]) if d_log_probs is None else d_log_probs
        d_hidden = torch.empty_like(hidden)
        chunks, kernel = head.chunks(len(weight)), _kernel(_overwrite_with_gradient, head.compiled)
        sum_dtype = weight.dtype if len(chunks) <= HALF_PRECISION_CHUNKS else torch.float32
        d_weight = torch.zeros_like(weight, dtype=sum_dtype) if ctx.needs_input_grad[1] else None
        for chunk in chunks:
            logits = ctx.logits.pop(0) if ctx.logits else hidden[chunk] @ weight.T
            for at, piece in head.pieces(chunk, logits):
                # Copies, since the compiler would build a new kernel for each view's offset.
                per_token = [values[..., at].clone() for values in (ctx.labels, head.scales, statistics, d_log_probs)]
                kernel(piece, ctx.cap, *per_token, None if d_entropy is None else d_entropy[at].clone())
            torch.mm(logits, weight, out=d_hidden[chunk])
            if d_weight is None:
                continue
            if sum_dtype == weight.dtype:
                d_weight.addmm_(logits.T, hidden[chunk])
            else:
                d_weight += logits.T @ hidden[chunk]
        return d_hidden, d_weight, None, None, None  # autograd casts each to its input's precision
