"""Edits the requests that any agent loop sends to the engine, on behalf of the sample that it is running for."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from grpo_plugins.api.draws import derive_seed

SEED_PARAMETERS = {"sglang": "sampling_seed"}


@dataclass
class Requester:
    """A sample, as its requests know it."""

    name: str
    """Unique among the samples in flight, and the same in every run."""
    seed: int | None
    sent: int = 0


REQUESTER: ContextVar[Requester] = ContextVar("requester")


def with_seeds(generate: Callable, engine: str) -> Callable:
    """One seed per request. An agent loop reuses its parameters, so a seed among them would repeat in every turn."""

    async def seeded(*args: Any, sampling_params: dict, **kwargs: Any) -> Any:
        if (sample := REQUESTER.get(None)) and sample.seed is not None:
            seed = derive_seed(sample.seed, sample.sent) if sample.sent else sample.seed
            sample.sent += 1
            sampling_params = {SEED_PARAMETERS.get(engine, "seed"): seed} | sampling_params
        return await generate(*args, sampling_params=sampling_params, **kwargs)

    return seeded


def with_unique_ids(generate: Callable) -> Callable:
    """For `full_determinism`, under which the engine gets the agent loop's request id, and verl's loops all say det-0.

    verl would send every request to the one replica that this id hashes to, and SGLang rejects an id that is in use.
    """

    async def renamed(request_id: str, **kwargs: Any) -> Any:
        if sample := REQUESTER.get(None):
            request_id = f"{request_id}-{sample.name}"
        return await generate(request_id, **kwargs)

    return renamed
