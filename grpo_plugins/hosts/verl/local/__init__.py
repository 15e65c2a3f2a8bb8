"""What lets stock verl run on a laptop or one GPU: a CPU platform and a `transformers` rollout."""

import os
from importlib import import_module
from typing import Any

from verl.plugin.platform import PlatformRegistry
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from grpo_plugins.hosts.verl.local.platform import CpuPlatform

ROLLOUT_NAME = "transformers"


def _replica() -> Any:
    return import_module(f"{__name__}.rollout").TransformersReplica


def register() -> None:
    if PlatformRegistry.get("cpu") is None:
        PlatformRegistry.register("cpu")(CpuPlatform)
    # verl has a function for the replica's registry, but none for this one.
    _ROLLOUT_REGISTRY[ROLLOUT_NAME, "async"] = f"{__name__}.rollout.WeightSender"
    RolloutReplicaRegistry.register(ROLLOUT_NAME, _replica)
    if os.getenv("VERL_PLATFORM") == "cpu" and PlatformRegistry.get("cpu") is CpuPlatform:
        import_module(f"{__name__}.cpu_engine")
