"""A CPU as one of verl's platforms. It is never detected; `VERL_PLATFORM=cpu` selects it."""

import os
import resource
from contextlib import nullcontext
from typing import Any

import psutil
import torch
from verl.plugin.platform import PlatformBase, get_platform, set_platform


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _CpuModule:
    """`torch.cpu`, plus the `torch.cuda` calls that verl makes on any device."""

    empty_cache = staticmethod(_nothing)
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)
    manual_seed = staticmethod(torch.manual_seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)

    def get_device_name(self, *_: Any) -> str:
        return "CPU"

    def memory_allocated(self, *_: Any) -> int:
        return psutil.Process().memory_info().rss

    def max_memory_allocated(self, *_: Any) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated

    def mem_get_info(self, *_: Any) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total


class CpuPlatform(PlatformBase):
    device_name = "cpu"
    vendor_name = "generic"
    device_module = _CpuModule()

    set_device = synchronize = set_allocator_settings = empty_cache = staticmethod(_nothing)
    profiler_start = profiler_stop = cudart = staticmethod(_nothing)
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    nvtx_range = staticmethod(nullcontext)

    def is_available(self) -> bool:
        return True

    def is_platform_available(self, use_smi_check: bool = False) -> bool:
        return False

    def current_device(self) -> str:
        # verl passes this to `Tensor.to`, where a number would mean a GPU.
        return "cpu"

    def device_count(self) -> int:
        return 1

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def is_ipc_supported(self) -> bool:
        return False

    def communication_backend_name(self) -> str:
        # verl would ask torch for "cpu:gloo,cpu:gloo", which it rejects. verl calls this just before it checks for
        # an existing group, so starting the group here makes it skip its own.
        if os.getenv("WG_BACKEND") == "ray" and not torch.distributed.is_initialized():
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            torch.distributed.init_process_group("gloo", os.getenv("DIST_INIT_METHOD"), rank=rank, world_size=size)
        return "gloo"

    # verl counts only GPU and NPU resources, so each rank takes a logical GPU.
    def ray_resource_name(self) -> str:
        return "GPU"

    def visible_devices_envvar(self) -> str:
        return "CUDA_VISIBLE_DEVICES"

    def ray_noset_envvars(self) -> list[str]:
        return ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]


def select_platform() -> None:
    """Select the CPU platform if the run asks for it.

    verl's launcher chooses a platform on import, before Hydra sets the `cpu` machine's variable.
    """
    if os.getenv("VERL_PLATFORM") == "cpu" and get_platform().device_name != "cpu":
        set_platform(CpuPlatform())
