"""Edits the requests that any agent loop sends to the engine, on behalf of the sample that it is running for."""

import pkgutil
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from grpo_plugins.api.draws import derive_seed
from grpo_plugins.core.gpu_pools import gpu_pools

SEED_PARAMETERS = {"sglang": "sampling_seed"}
LONG_PROMPT = 1024
"""The prompt length from which reading and caching it once for its group outweighs a less even load."""
GROUPS_PER_REPLICA = 8
"""The fewest groups for each replica at which a group stays on one.

With fewer, one group of long responses could hold up its replica.
"""


@dataclass
class Requester:
    """A sample, as its requests know it."""

    group: str
    number: int
    """The sample's number. With `group`, it is unique among the samples in flight, and the same in every run."""
    seed: int | None
    sent: int = 0
    route: str = ""
    """The id of all the sample's requests. verl sends the requests of one id to one replica."""


REQUESTER: ContextVar[Requester] = ContextVar("requester")


class _FinalOnly:
    """Becomes vLLM's own constant as the server unpickles it, so that no agent-loop worker need import vLLM."""

    def __reduce__(self) -> tuple:
        return pkgutil.resolve_name, ("vllm.sampling_params:RequestOutputKind.FINAL_ONLY",)


class EditedRequests:
    """Stands in for the `generate` of verl's client."""

    def __init__(self, generate: Callable, config: DictConfig) -> None:
        rollout = config.actor_rollout_ref.rollout
        self._generate, self._seed_parameter = generate, SEED_PARAMETERS.get(rollout.name, "seed")
        # verl reads only a request's last output, and vLLM would build one for every token.
        final_only = rollout.name == "vllm" and config.grpo.trainer == "sync"
        self._params = {"output_kind": _FinalOnly()} if final_only else {}
        # Under full_determinism the engine gets the loop's own id, which must differ among the requests in flight.
        self._deterministic = rollout.full_determinism
        self._routes = not (rollout.full_determinism or rollout.router_config_path)
        sizes = (rollout.tensor_model_parallel_size, rollout.pipeline_model_parallel_size)
        replicas = sum(pool.gpus for pool in gpu_pools(config)) / (sizes[0] * sizes[1])  # at most
        self._enough_groups = config.data.train_batch_size >= GROUPS_PER_REPLICA * replicas

    async def __call__(self, request_id: str, *, prompt_ids: list[int], sampling_params: dict, **rest: Any) -> Any:
        params: dict[str, Any] = self._params
        if sample := REQUESTER.get(None):
            request_id = self._id_for(sample, request_id, len(prompt_ids))
            if sample.seed is not None:
                # An agent loop reuses its parameters, so a seed among them would repeat in every turn.
                seed = derive_seed(sample.seed, sample.sent) if sample.sent else sample.seed
                params = params | {self._seed_parameter: seed}
            sample.sent += 1
        return await self._generate(request_id, prompt_ids=prompt_ids, sampling_params=params | sampling_params, **rest)

    def _id_for(self, sample: Requester, given: str, prompt_length: int) -> str:
        """Return a request's id.

        An episode's turns stay on the replica that has cached them, and so does a group with a long prompt.
        """
        own = f"{sample.group}-{sample.number}"
        if self._deterministic:  # verl's loops then all say det-0, which would send every request to one replica
            return f"{given}-{own}"
        if not sample.route:
            sample.route = sample.group if self._enough_groups and prompt_length >= LONG_PROMPT else own
        return sample.route if self._routes else given
