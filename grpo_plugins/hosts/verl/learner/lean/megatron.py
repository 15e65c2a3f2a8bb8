"""verl's Megatron engine with the lean head. A batch that does not ask for it runs as in stock verl.

The output layer passes the hidden states on in the place of logits, and verl hands them to our processor with the
labels in its own packed layout. So packing, context parallelism and pipelines all stay verl's.
"""

from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name

from grpo_plugins.hosts.verl.learner.lean.head import Head
from grpo_plugins.hosts.verl.learner.lean.model import trained_positions


class LeanMegatronEngine:
    _head_weight: Tensor | None = None
    """This rank's part of the vocabulary, from the moment that the output layer is reached until the head has run."""

    def forward_backward_batch(self: Any, data: TensorDict, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().forward_backward_batch, data, *args, **kwargs)  # type: ignore[misc]
        if not tu.get(data, "grpo_lean_head"):
            return run()
        from verl.utils.megatron_utils import unwrap_model

        layers = [model.output_layer for model in map(unwrap_model, self.module) if model.post_process]
        self._frugal, self.engine_config.use_fused_kernels = self.engine_config.use_fused_kernels, False
        tu.assign_non_tensor(data, use_fused_kernels=False)
        for layer in layers:
            layer.forward = partial(self._pass_hidden_states, layer)
        try:
            return run()
        finally:
            self.engine_config.use_fused_kernels = self._frugal
            for layer in layers:
                del layer.forward

    def _pass_hidden_states(self, layer: Any, hidden: Tensor, weight: Tensor | None = None, **_: Any) -> tuple:
        """Stands in for the output layer, and so must sum the hidden states' gradient over the vocabulary's parts."""
        from megatron.core import tensor_parallel

        self._head_weight, self._head_group = layer.weight if weight is None else weight, layer.tp_group
        if layer.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=layer.tp_group), None
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=layer.tp_group), None

    def _lm_head_logits_processor(self: Any, logits: Tensor, label: Tensor, temperature: Tensor, **how: Any) -> dict:
        weight, self._head_weight = self._head_weight, None
        if weight is None:
            return super()._lm_head_logits_processor(logits, label, temperature, **how)  # type: ignore[misc]
        trained = self._packed_positions(how)
        compiled = get_device_name() == "cuda" and not self.engine_config.full_determinism
        entropy = how["calculate_entropy"]
        head = Head(label[0, trained], temperature[0, trained], entropy, compiled, self._frugal, self._head_group)
        names = ("log_probs", "entropy") if entropy else ("log_probs",)
        return {
            name: values.new_zeros(label.shape[1]).index_copy(0, trained, values)[None]
            for name, values in zip(names, head(logits[0].index_select(0, trained), weight), strict=False)
        }

    def _packed_positions(self: Any, how: dict[str, Any]) -> Tensor:
        """The places in this rank's packed tokens that predict a trained token."""
        from verl.models.mcore.util import get_thd_quant_align_size, preprocess_thd_engine

        tokens = how["batch"]["input_ids"]
        marks = torch.zeros_like(tokens.values()).index_fill_(0, trained_positions(how["batch"])[0], 1)
        packed = preprocess_thd_engine(
            torch.nested.nested_tensor_from_jagged(marks, tokens.offsets()),
            pre_process=True,
            quant_align_size=get_thd_quant_align_size(self.tf_config),
            **{name: how[name] for name in ("local_cp_size", "pad_to_length_bucket", "cp_layout")},
        )[0]
        return packed[0].nonzero().flatten()
