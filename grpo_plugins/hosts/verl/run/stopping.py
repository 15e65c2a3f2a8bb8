"""How a run is asked to stop, and whether its workers can still save once it has."""

import contextlib
import threading
from pathlib import Path
from typing import Any

import ray
from omegaconf import DictConfig
from verl.utils.device import get_torch_device

from grpo_plugins.errors import GrpoError
from grpo_plugins.hosts.verl.run.signs import STOP_FILE

LEARNER_PATIENCE = 20
ROLLOUT_PATIENCE = 120
"""Seconds that a run which is stopping waits for the learner's ranks, and for the rollout."""


def stop_if_asked(config: DictConfig) -> None:
    if config.run_dir and (request := Path(config.run_dir, STOP_FILE).expanduser()).exists():
        request.unlink(missing_ok=True)
        raise GrpoError(f"The run was asked to stop, through {request}.")


def require_idle_ranks(workers: list[Any]) -> None:
    """Raise GrpoError unless every rank of the learner is free to save.

    A rank that fails alone leaves the others in a collective. A save would wait behind it until NCCL gives up.
    """
    idle = [worker.__ray_call__.remote(lambda _: get_torch_device().synchronize()) for worker in workers]
    try:
        ray.get(idle, timeout=LEARNER_PATIENCE)
    except ray.exceptions.GetTimeoutError:
        raise GrpoError("some of the learner's ranks are stuck") from None
    except ray.exceptions.RayError as error:
        raise GrpoError("one of the learner's ranks has ended or lost its device") from error


def free_rollout_memory(replicas: Any) -> None:
    """Put the rollout to sleep, since saving needs the GPUs' memory.

    It may be asleep already, or have crashed or frozen.
    """

    def sleep() -> None:
        with contextlib.suppress(Exception):
            replicas.abort_replicas()
            replicas.sleep_replicas()

    thread = threading.Thread(target=sleep, daemon=True)
    thread.start()
    thread.join(ROLLOUT_PATIENCE)
