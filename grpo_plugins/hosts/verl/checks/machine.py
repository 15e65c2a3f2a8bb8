"""What a run needs of the machine that it starts on."""

from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from omegaconf import DictConfig

from grpo_plugins.core.gpu_pools import gpu_pools
from grpo_plugins.hosts.verl.checks.nodes import cluster_address
from grpo_plugins.hosts.verl.checks.packages import missing_module, needed_modules, vllm_version
from grpo_plugins.hosts.verl.settings import ACTOR, MODEL, ROLLOUT, get, uses_lora


def local_problems(config: DictConfig) -> list[str]:
    """Settings that the CPU platform or the transformers rollout cannot honour."""
    if get(config, f"{ROLLOUT}.name") != "transformers":
        return []
    sizes = [f"{ROLLOUT}.{kind}_parallel_size" for kind in ("tensor_model", "data", "pipeline_model")]
    problems = [f"The transformers rollout needs `{key}=1`." for key in sizes if get(config, key) != 1]
    if uses_lora(config) and not get(config, f"{MODEL}.lora.merge"):
        problems.append(f"The transformers rollout takes merged weights only. Add `{MODEL}.lora.merge=true`.")
    if any(get(config, f"{ROLLOUT}.quantization.{key}") for key in ("linear", "moe", "config_file")):
        problems.append(f"The transformers rollout takes no quantised weights. Remove {ROLLOUT}.quantization.")
    if config.trainer.device == "cpu" and get(config, f"{ACTOR}.strategy") != "fsdp2":
        problems.append(f"A CPU needs `{ACTOR}.strategy=fsdp2`.")
    if cluster_address(config) is None:
        problems += _missing_devices(config)
    return problems


def start_problems(config: DictConfig, out: Path) -> Iterator[str]:
    """Yield what would stop the run on this machine. Only `train` asks, so that `check` works on a login node."""
    address = cluster_address(config)
    if "working_dir_files" in out.parts:
        yield f"{out} is in the Ray job's working directory, which Ray deletes. Give --out a folder on shared storage."
    if address and address.startswith(("http://", "https://")):
        yield f"{address} is Ray's dashboard. Use `ray job submit`, or set RAY_ADDRESS to the head's HOST:6379."
    if address is None and get(config, f"{ROLLOUT}.name") != "transformers" and config.trainer.device == "cuda":
        yield from list(_missing_devices(config)) or _missing_modules(config)
    yield from old_vllm_here(config)


def old_vllm_here(config: DictConfig) -> list[str]:
    """Refuse a vLLM on this machine that is too old. On a cluster the nodes are asked instead."""
    runs_here = get(config, f"{ROLLOUT}.name") == "vllm" and cluster_address(config) is None
    return vllm_version(config, version("vllm"), "this machine") if runs_here and find_spec("vllm") else []


def _missing_devices(config: DictConfig) -> Iterator[str]:
    """Refuse a run that needs more GPUs or nodes than this machine has, when there is no cluster to join."""
    learner, *others = gpu_pools(config)
    beside = sum(pool.gpus for pool in others)
    needed = learner.gpus_per_node + beside
    found = torch.cuda.device_count() if config.trainer.device == "cuda" else needed
    if learner.nodes > 1 or found < needed:
        smaller = f"trainer.nnodes=1 trainer.n_gpus_per_node={found - beside}" if found > beside else "+machine=cpu"
        more = "".join(f" and {pool.gpus} for {pool.section}" for pool in others)
        yield (
            f"The run needs {learner.nodes} node(s) of {learner.gpus_per_node} GPU(s){more}, but this machine has "
            f"{found} and no Ray cluster is named. Set RAY_ADDRESS (to auto on one of its nodes), or use {smaller}."
        )


def _missing_modules(config: DictConfig) -> Iterator[str]:
    if missing := next((module for module in needed_modules(config) if find_spec(module) is None), None):
        yield missing_module(missing, "this machine")
