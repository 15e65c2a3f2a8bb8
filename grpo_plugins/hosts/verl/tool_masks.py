"""For a run without a recipe: verl's agent-loop manager, made to tell the reward manager which tokens are a tool's."""

from typing import Any

import ray
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, AgentLoopWorkerTQ


class Worker(AgentLoopWorkerTQ.__ray_actor_class__):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Ray would send the worker a copy of an inherited __init__, in which super() no longer finds its class.
        super().__init__(*args, **kwargs)

    async def _compute_score(self, outputs: list[Any], kwargs: dict) -> None:
        await super()._compute_score(outputs, kwargs | {"response_mask": outputs[-1].response_mask})


class Manager(AgentLoopManagerTQ):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.agent_loop_workers_class = ray.remote(Worker)
