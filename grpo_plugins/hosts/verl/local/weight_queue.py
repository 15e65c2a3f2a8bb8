"""`checkpoint_engine.backend=ray_queue`: weights go through Ray, where verl's engines need NCCL or RDMA."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from ray.util.queue import Queue
from torch import Tensor
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry


@CheckpointEngineRegistry.register("ray_queue")
class WeightQueue(CheckpointEngine):
    """Sends weights through Ray's queues.

    The first training rank puts a whole model into one queue for each rollout rank, so it suits small models.
    """

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._sends = is_master
        self._queues: list[Queue] = []

    def prepare(self) -> dict:
        return {}

    @classmethod
    def build_topology(cls, trainer_ranks: int, rollout_ranks: int, metadata: list) -> tuple[dict, dict]:
        receivers = list(range(rollout_ranks))
        return {"receivers": [receivers] * trainer_ranks}, {"receivers": [[rank] for rank in receivers]}

    def init_process_group(self, receivers: list[int]) -> None:
        options = {"get_if_exists": True, "num_cpus": 0}
        self._queues = self._queues or [Queue(1, options | {"name": f"grpo_weights_{rank}"}) for rank in receivers]

    def finalize(self) -> None:
        """The queues stay for the next transfer."""

    async def send_weights(self, weights: Iterable[tuple[str, Tensor]], global_steps: int | None = None) -> None:
        # Every rank must walk through them, since each tensor is gathered from all ranks.
        copies = [(name, tensor.detach().to("cpu", copy=True)) for name, tensor in weights]
        if self._sends:
            for queue in self._queues:
                await queue.put_async(copies)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[Any]:
        for pair in await self._queues[0].get_async():
            yield pair
