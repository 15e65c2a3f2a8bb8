"""The packages that a run imports only after its models have loaded, whether on this machine or on a cluster's node."""

from collections.abc import Iterator

from omegaconf import DictConfig
from packaging.version import Version

from grpo_plugins.core.gpu_pools import trainer_mode
from grpo_plugins.hosts.verl.checks.advice import skippable
from grpo_plugins.hosts.verl.settings import ACTOR, FSDP, MODEL, ROLLOUT, attention_of, get

OLDEST_VLLM = "0.34.0"
"""The oldest vLLM that works.

verl accepts older ones and then hangs, since its weight update imports `start_reload`.
"""
INSTALL = {
    "vllm": "Run: pip install 'grpo-plugins[vllm]'",
    "sglang": "Run: pip install sglang==0.5.20",
    "flash_attn": "Run: pip install flash-attn==2.8.3 --no-build-isolation",
    "megatron": "Run: pip install 'grpo-plugins[megatron]'",
    "megatron.bridge": "It must be installed without its own pins; see docs/clusters.md.",
    "transformer_engine": "It must be built for your PyTorch; see docs/clusters.md.",
    "liger_kernel": "Run: pip install liger-kernel",
    "cupy": "Run: pip install 'verl[cupy-cu130]', or the CuPy for your CUDA.",
    "nixl": "Run: pip install nixl",
    "mooncake": "Run: pip install mooncake-transfer-engine",
}
# What each value of rollout.checkpoint_engine.backend imports to send the weights to other GPUs.
WEIGHT_SENDERS = {
    "nccl": ["cupy"],
    "delta_sharded": ["cupy"],
    "nixl": ["nixl", "cupy"],
    "sharded_nixl": ["nixl"],
    "mooncake": ["mooncake"],
}


def needed_modules(config: DictConfig) -> list[str]:
    """Return the modules that every NVIDIA GPU node needs, each after its parent package."""
    if config.trainer.device != "cuda":
        return []
    modules = [get(config, f"{ROLLOUT}.name")]
    if get(config, f"{ACTOR}.strategy") == "megatron":
        modules += ["megatron", "megatron.bridge", "transformer_engine"]
    elif get(config, f"{ACTOR}.strategy") in FSDP and attention_of(config) == "flash_attention_2":
        modules.append("flash_attn")
    if get(config, f"{MODEL}.use_liger"):
        modules.append("liger_kernel")
    if trainer_mode(config) == "separate_async":
        modules += WEIGHT_SENDERS.get(get(config, f"{ROLLOUT}.checkpoint_engine.backend"), [])
    return [module for module in modules if module in INSTALL]


def missing_module(module: str, where: str) -> str:
    return f"The run needs {module}, which is not installed on {where}. {INSTALL[module]}"


@skippable
def vllm_version(config: DictConfig, version: str | None, where: str) -> Iterator[str]:
    if get(config, f"{ROLLOUT}.name") == "vllm" and version and Version(version) < Version(f"{OLDEST_VLLM}.dev0"):
        yield (
            f"vLLM is {version} on {where}, and verl hangs at its first weight update on any before {OLDEST_VLLM}. "
            f"{INSTALL['vllm']}."
        )
