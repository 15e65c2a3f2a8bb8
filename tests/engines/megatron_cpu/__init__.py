"""verl's Megatron engine on a CPU. `actor_rollout_ref.model.external_lib=engines.megatron_cpu` selects it.

Megatron-Bridge builds and loads the model, and megatron-core trains it over gloo. No file of theirs is edited. This
package supplies what a CPU lacks: CUDA's calls, two of Transformer Engine's layers, and Bridge's imports.
"""

from dataclasses import dataclass

import torch
from engines.megatron_cpu import bridge, cuda, layers
from verl.workers.config import McoreEngineConfig
from verl.workers.engine import EngineRegistry
from verl.workers.engine.megatron import MegatronEngineWithLMHead

FUSED_KERNELS = ("apply_rope_fusion", "masked_softmax_fusion", "moe_permute_fusion", "moe_grouped_gemm")


@dataclass
class Float32Config(McoreEngineConfig):
    """A `_target_` for the `megatron` sections. verl's engine can run in float32, but its config refuses it."""

    def __post_init__(self):
        super().__post_init__()
        object.__setattr__(self, "dtype", "float32")


@EngineRegistry.register("language_model", "megatron", device="cpu")
class CpuMegatronEngine(MegatronEngineWithLMHead):
    def __init__(self, engine_config, **parts):
        # Only here, since the driver and the rollout import this package too.
        cuda.answer_on_the_cpu()
        layers.replace_norm()
        bridge.import_without_gpu_packages()
        overrides = {**engine_config.override_transformer_config, **dict.fromkeys(FUSED_KERNELS, False)}
        object.__setattr__(engine_config, "override_transformer_config", overrides)
        super().__init__(engine_config=engine_config, **parts)

    def _build_megatron_module(self):
        self.provider.transformer_layer_spec = layers.layer_spec
        return super()._build_megatron_module()

    def _routed_num_tokens(self, data):
        # A view of the batch's offsets. verl sums it in place, after a move that copies it only on a GPU.
        return super()._routed_num_tokens(data).clone()

    @torch.no_grad()  # in float32 the optimiser loads into views of the weights
    def load_checkpoint(self, *args, **kwargs):
        """Without Transformer Engine, Megatron uses PyTorch's AdamW, whose state it does not restore by itself."""
        adams = [part.optimizer for part in self.optimizer.chained_optimizers]
        weights = [(adam, weight) for adam in adams for group in adam.param_groups for weight in group["params"]]
        for adam, weight in weights:
            adam.state[weight].update(
                step=torch.tensor(0.0), exp_avg=torch.zeros(weight.shape), exp_avg_sq=torch.zeros(weight.shape)
            )
        super().load_checkpoint(*args, **kwargs)
        for adam, weight in weights:
            adam.state[weight]["step"] = torch.tensor(float(adam.param_groups[0]["step"]))
