"""What a loss sees: log-probs and advantages per token."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from grpo_plugins.api.record import Record
from grpo_plugins.errors import DataError

MAX_EXPONENT = 20.0


def bounded_exp(x: Tensor) -> Tensor:
    """exp(min(x, 20)), which cannot overflow. Past the bound the gradient stays at e^20 instead of vanishing."""
    return (x.detach().clamp(max=MAX_EXPONENT) + (x - x.detach())).exp()


def usable_log_probs(values: Tensor) -> Tensor:
    """Mark the values that can be the log-prob of a sampled token. NaN cannot."""
    return values.abs() < 1000


class Tokens(Record):
    """One slice of a mini-batch. Every tensor is `[rows, width]`, at least float32, and 0 where `mask` is False."""

    def __init__(
        self,
        log_probs: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        mask: Tensor,
        ref_log_probs: Tensor | None = None,
        rollout_log_probs: Tensor | None = None,
        entropy: Tensor | None = None,
        columns: Mapping[str, Any] | None = None,
        step: int | None = None,
        teacher_log_probs: Tensor | None = None,
    ) -> None:
        if not isinstance(log_probs, Tensor) or log_probs.ndim != 2:
            raise DataError("log_probs must be a tensor of shape [rows, width].")
        self._like, self._columns, self._step = log_probs, columns or {}, step
        self._dtype = torch.promote_types(log_probs.dtype, torch.float32)
        self._optional = {"ref_log_probs": ref_log_probs, "rollout_log_probs": rollout_log_probs, "entropy": entropy}
        self._optional["teacher_log_probs"] = teacher_log_probs
        self.mask: Tensor = self._shaped("mask", mask, torch.bool)
        self.log_probs: Tensor = self._clean("log_probs", log_probs)
        self.old_log_probs: Tensor = self._clean("old_log_probs", old_log_probs).detach()
        self.advantages: Tensor = self._per_token("advantages", advantages)
        self.reports: dict[str, Tensor] = {}
        self.zero_on_dead_rows: set[str] = set()

    @cached_property
    def log_ratio(self) -> Tensor:
        return self.log_probs - self.old_log_probs

    @cached_property
    def ratio(self) -> Tensor:
        """The probability ratio pi / pi_old."""
        return bounded_exp(self.log_ratio)

    @cached_property
    def ref_log_probs(self) -> Tensor:
        return self._given("ref_log_probs").detach()

    @cached_property
    def teacher_log_probs(self) -> Tensor:
        """The teacher's log-prob of each sampled token."""
        return self._given("teacher_log_probs").detach()

    @cached_property
    def rollout_log_probs(self) -> Tensor:
        """The sampler's log-probs, after its temperature, top-p and top-k.

        An engine gives NaN, -inf or -9999 for a token that it could not score. The old policy's log-prob stands in, so
        that token goes uncorrected.
        """
        given = self._given("rollout_log_probs").detach()
        usable = usable_log_probs(given)
        self.report("bad_sampler_log_prob_share", ~usable)
        return torch.where(usable, given, self.old_log_probs)

    @cached_property
    def entropy(self) -> Tensor:
        return self._given("entropy")

    def column(self, name: str) -> Tensor:
        """What a plugin `put`, or a data or reward column. One number per row is repeated over the row's tokens."""
        if name not in self._columns:
            raise DataError(f"A loss needs the column {name!r}, which was not given. Is it in @declare(columns=...)?")
        return self._per_token(f"The column {name!r}", self._columns[name])

    def with_advantages(self, advantages: Tensor) -> "Tokens":
        """The same tokens with other advantages, per row or per token, to pass to another loss."""
        changed = copy.copy(self)
        changed.advantages = self._per_token("advantages", advantages)
        return changed

    def report(self, name: str, values: Tensor, zero_on_dead_rows: bool = False) -> None:
        """Log the mean of `values` over the unmasked tokens as `grpo/<name>`. Report the same names on every call.

        With `zero_on_dead_rows`, rows that were skipped for having no advantage count in the mean, as 0.
        """
        self.reports[name] = torch.where(self.mask, values.detach(), 0).sum().to(self._dtype)
        if zero_on_dead_rows:
            self.zero_on_dead_rows.add(name)

    def _given(self, name: str) -> Tensor:
        values = self._optional[name]
        if values is None:
            raise DataError(f"This method needs `{name}`, which was not given.")
        return self._clean(name, values)

    def _per_token(self, name: str, values: Any) -> Tensor:
        values = torch.as_tensor(values, dtype=self._dtype)
        if values.shape in ((len(self._like),), (len(self._like), 1)):
            values = values.reshape(-1, 1).expand(self._like.shape)
        return self._clean(name, values).detach()

    def _clean(self, name: str, values: Tensor) -> Tensor:
        # `where`, unlike a product, keeps a NaN under the mask out of both the loss and the gradient.
        return torch.where(self.mask, self._shaped(name, values, self._dtype), 0.0)

    def _shaped(self, name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
        values = torch.as_tensor(values, dtype=dtype, device=self._like.device)
        if values.shape != self._like.shape:
            raise DataError(f"{name} has shape {list(values.shape)}, but log_probs has {list(self._like.shape)}.")
        return values
