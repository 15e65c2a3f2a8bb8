"""verl's own FSDP engine, registered for the CPU."""

import copy
from typing import Any

from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
class CpuEngine(FSDPEngineWithLMHead):
    engine_config: Any

    def _build_fsdp_module(self, module: Any) -> Any:
        # `forward_only` makes verl offload the reference model to pinned memory, which needs an accelerator.
        config, self.engine_config = self.engine_config, copy.copy(self.engine_config)
        object.__setattr__(self.engine_config, "forward_only", False)
        try:
            return super()._build_fsdp_module(module)
        finally:
            self.engine_config = config
