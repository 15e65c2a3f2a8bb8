"""Adapts TRL's vLLM wrapper to a rollout of several rounds, in which each draw has its own settings."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object, set_seed

from grpo_plugins.api.draws import Draw, derive_seed


def is_colocated(trainer: Any) -> bool:
    """Whether vLLM runs in the trainer's own processes, and not in a server."""
    return trainer.use_vllm and hasattr(trainer.vllm_generation, "llm")


def follow_seed(generation: Any, seed: int) -> None:
    """Seed vLLM from the run's seed.

    TRL seeds vLLM by the process's number alone, and vLLM then resets the generators that it samples from.
    """
    engine = generation.accelerator.process_index // generation.tensor_parallel_size
    set_seed(derive_seed(seed, engine) % 2**32)


@contextmanager
def settings_per_draw(generation: Any, draws: Sequence[Draw], seeded: bool) -> Iterator[None]:
    """Give each draw its own temperature and seed.

    TRL gives all prompts one set of sampling parameters, where vLLM also takes one for each.
    """
    if (size := generation.tensor_parallel_size) > 1:  # the engine gets the prompts of all the processes that share it
        first = generation.accelerator.process_index // size * size
        draws = gather_object(list(draws))[first * len(draws) : (first + size) * len(draws)]
    stock = generation.llm.generate

    def generate(prompts: list, sampling_params: Any, **options: Any) -> Any:
        each = [copy.copy(sampling_params) for _ in draws]
        for params, draw in zip(each, draws, strict=True):
            params.temperature = draw.temperature or params.temperature
            params.seed = draw.seed if seeded else None
        return stock(prompts, sampling_params=each, **options)

    with _replaced(generation.llm, "generate", generate):
        yield


@contextmanager
def at_temperature(generation: Any, temperature: float) -> Iterator[None]:
    with _replaced(generation, "temperature", temperature):
        yield


@contextmanager
def kept_awake(generation: Any) -> Iterator[None]:
    """Keep vLLM awake through a rollout.

    In sleep mode TRL discards vLLM's weights after each call, and the next call has to load them again.
    """
    with _replaced(generation, "sleep", lambda: None):
        yield
    generation.sleep()


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)
