"""What a recipe changes in verl's Megatron engine, whichever machine or script chose it."""

from importlib.util import find_spec
from typing import Any

APEX_KERNEL = "fused_weight_gradient_mlp_cuda"


def run_without_apex(engine_config: Any) -> None:
    """Turn gradient accumulation fusion off if Apex is absent.

    Megatron-Bridge turns this fusion on wherever Transformer Engine is installed, but the LM head takes Apex's.
    """
    if not find_spec(APEX_KERNEL):
        overrides = {"gradient_accumulation_fusion": False, **engine_config.override_transformer_config}
        object.__setattr__(engine_config, "override_transformer_config", overrides)  # verl freezes the field


def resume_the_schedule(engine: Any) -> None:
    """Make the loader restore the learning-rate schedule's position.

    By default verl does not load the learning-rate schedule's position, so a resumed run warms up again.

    Its one setting for that also swaps the run's schedule for the checkpoint's. Set on the loader alone, it restores
    the position and nothing else, as FSDP does.
    """
    engine.checkpoint_mananager.use_checkpoint_opt_param_scheduler = True
