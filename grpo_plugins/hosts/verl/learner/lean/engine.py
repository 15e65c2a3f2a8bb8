"""verl's FSDP engine with the lean pass. A batch that does not ask for it runs as in stock verl."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name
from verl.workers.engine import EngineRegistry
from verl.workers.engine.utils import postprocess_batch_func

from grpo_plugins.hosts.verl.learner.lean import ATTENTION, HEAD_ONLY_TYPES, MODEL_TYPES
from grpo_plugins.hosts.verl.learner.lean.delta_net import separate_packed_rows
from grpo_plugins.hosts.verl.learner.lean.megatron import LeanMegatronEngine
from grpo_plugins.hosts.verl.learner.lean.micro_batches import TreeCutter
from grpo_plugins.hosts.verl.learner.lean.model import LeanPass, accept_lean_passes


def register_lean_engine(backend: str) -> str:
    """Extend whichever engine this platform has for FSDP or Megatron. Returns the vendor name that selects it."""
    vendor = "grpo_plugins"
    stock: Any = EngineRegistry.get_engine_cls("language_model", backend)
    lean = LeanMegatronEngine if backend == "megatron" else LeanEngine
    if not issubclass(stock, lean):
        extended = type(f"Lean{stock.__name__}", (lean, stock), {})
        device = os.getenv("VERL_ENGINE_DEVICE") or get_device_name()  # as verl will look it up
        EngineRegistry.register("language_model", backend, device, vendor)(extended)
    return vendor


class LeanEngine:
    engine_config: Any

    def _build_module(self) -> Any:
        module = super()._build_module()  # type: ignore[misc]
        self._hf_config = module.config
        if module.config.model_type in MODEL_TYPES and hasattr(module, "lm_head"):
            accept_lean_passes(module)
        separate_packed_rows(module)
        return module

    def forward_backward_batch(self, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        run = partial(super().forward_backward_batch, loss_function=loss_function, forward_only=forward_only)  # type: ignore[misc]
        if not tu.get(data, "grpo_share_prompts"):
            return run(data)
        # The switch spans the backward pass, where gradient checkpointing runs attention again.
        configured, self._hf_config._attn_implementation = self._hf_config._attn_implementation, ATTENTION
        try:
            return self._run_as_trees(data, run, forward_only) if tu.get(data, "use_dynamic_bsz") else run(data)
        finally:
            self._hf_config._attn_implementation = configured

    def _run_as_trees(self: Any, data: TensorDict, run: Callable[[TensorDict], dict], forward_only: bool) -> dict:
        """Runs micro-batches of our cutting. verl would part the rows that share a prefix, and count it for each."""
        cutter = TreeCutter(data, tu.get(data, "max_token_len_per_gpu"))
        count = torch.tensor(cutter.fewest(), device=get_device_name())  # FSDP needs as many on every rank
        torch.distributed.all_reduce(count, torch.distributed.ReduceOp.MAX, self.get_data_parallel_group())
        parts, outputs = cutter.cut(int(count)), []
        for rows in parts:
            micro_batch = tu.index_select_tensor_dict(data, rows)
            tu.assign_non_tensor(micro_batch, use_dynamic_bsz=False, micro_batch_size_per_gpu=len(rows))
            with self._gradient_sync_context(is_last_micro_batch=forward_only or rows is parts[-1]):
                output = run(micro_batch)
            outputs.append(output | {"loss": sum(output["loss"])})
        return postprocess_batch_func(outputs, parts, data)

    def prepare_model_inputs(self, micro_batch: TensorDict) -> tuple[dict, dict]:
        if not tu.get(micro_batch, "grpo_lean_head"):
            return super().prepare_model_inputs(micro_batch)  # type: ignore[misc]
        # The compiler picks a reduction's kernel by timing several, which round differently.
        may_compile = self.engine_config.use_torch_compile and not self.engine_config.full_determinism
        lean = LeanPass(
            micro_batch,
            share_prompts=tu.get(micro_batch, "grpo_share_prompts"),
            entropy=bool(tu.get(micro_batch, "calculate_entropy")),
            compiled=may_compile and get_device_name() == "cuda",
            frugal=bool(tu.get(micro_batch, "use_fused_kernels")),
        )
        if self._hf_config.model_type in HEAD_ONLY_TYPES:
            unfused = micro_batch.copy()  # or verl would add the arguments of its own head
            tu.assign_non_tensor(unfused, use_fused_kernels=False)
            lean.model_inputs, _ = super().prepare_model_inputs(unfused)  # type: ignore[misc]
        return lean.inputs, {"grpo_pass": lean}

    def prepare_model_outputs(self, output: Any, output_args: dict, *args: Any, **kwargs: Any) -> dict:
        if (lean := output_args.get("grpo_pass")) is None:
            return super().prepare_model_outputs(output, output_args, *args, **kwargs)  # type: ignore[misc]
        names = ("log_probs", "entropy") if lean.head.entropy else ("log_probs",)
        return {name: lean.per_sequence(values) for name, values in zip(names, output, strict=False)}
