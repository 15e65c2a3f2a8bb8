"""Runs a Hugging Face model on only the tokens that the loss needs."""

from functools import wraps
from itertools import accumulate
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from grpo_plugins.hosts.verl.learner.lean import attention  # noqa: F401  (registers it)
from grpo_plugins.hosts.verl.learner.lean.head import Head
from grpo_plugins.hosts.verl.learner.lean.packing import PrefixTree, Segments
from grpo_plugins.hosts.verl.learner.lean.prefixes import needed_tokens


def trained_positions(batch: TensorDict) -> tuple[Tensor, Tensor]:
    """The places in the rows' tokens, end to end, that predict a trained token; and the row of each."""
    response_bounds = batch["response_mask"].offsets()
    trained = batch["response_mask"].values().nonzero().flatten()
    row = torch.searchsorted(response_bounds, trained, right=True) - 1
    # A response ends where its row does, and position i predicts token i + 1.
    return trained + (batch["input_ids"].offsets() - response_bounds)[row + 1] - 1, row


class LeanPass:
    """One micro-batch. A plain object, so that FSDP and PEFT pass it through untouched."""

    def __init__(self, batch: TensorDict, share_prompts: bool, entropy: bool, compiled: bool, frugal: bool) -> None:
        tokens, self._offsets = batch["input_ids"].values(), batch["input_ids"].offsets()
        self._predicting, row = trained_positions(batch)
        self._total = len(tokens)
        temperatures = torch.as_tensor(batch["temperature"], device=tokens.device).expand(len(batch))
        self.head = Head(tokens[self._predicting + 1], temperatures[row], entropy, compiled, frugal)

        self.segments: Segments | None = None
        if share_prompts:
            rows = needed_tokens(batch)
            tree = PrefixTree(rows, tokens.device)
            row_starts = torch.tensor([0, *accumulate(map(len, rows))], device=tokens.device)
            self.head_rows = tree.places[self._predicting + (row_starts - self._offsets)[row]]
            tokens, positions, self.segments = tree.tokens, tree.positions, tree.segments
        else:
            self.head_rows = self._predicting
            positions = torch.arange(len(tokens), device=tokens.device)
            positions -= self._offsets[:-1].repeat_interleave(self._offsets.diff(), output_size=len(tokens))
        self.model_inputs = {"input_ids": tokens[None], "position_ids": positions[None]}

    @property
    def inputs(self) -> dict[str, Any]:
        return {**self.model_inputs, "grpo_pass": self}

    def per_sequence(self, values: Tensor) -> Tensor:
        """Lay values out as verl expects: jagged over whole sequences, with 0 at prompt and masked positions."""
        whole = values.new_zeros(self._total).index_copy(0, self._predicting, values)
        return torch.nested.nested_tensor_from_jagged(whole, self._offsets)


def accept_lean_passes(model: Any) -> None:
    """Let this one instance take `grpo_pass`. Without it, it runs as before.

    The work has to happen inside the model's and the head's own calls, where FSDP has gathered their weights.
    """
    model_forward, head = model.forward, model.lm_head
    head_forward, cap = head.forward, getattr(model.config, "final_logit_softcapping", None)

    @wraps(model_forward)  # verl reads its signature to decide whether to pass the bounds of packed rows
    def forward(*args: Any, grpo_pass: LeanPass | None = None, **kwargs: Any) -> Any:
        if grpo_pass is None:
            return model_forward(*args, **kwargs)
        inputs = {name: kwargs[name] for name in grpo_pass.model_inputs}
        if grpo_pass.segments:
            inputs["grpo_segments"] = grpo_pass.segments
        hidden = model.model(**inputs, use_cache=False).last_hidden_state[0]
        return model.lm_head(hidden.index_select(0, grpo_pass.head_rows), grpo_pass.head)

    def forward_head(hidden: Tensor, lean: Head | None = None) -> Any:
        return head_forward(hidden) if lean is None else lean(hidden, head.weight, cap)

    model.forward, head.forward = forward, forward_head
