import asyncio

import pytest

from grpo_plugins import Draw
from grpo_plugins.hosts.verl.agent_loop import _SAMPLE, _Sample, _with_seeds


@pytest.mark.parametrize(("engine", "parameter"), [("vllm", "seed"), ("sglang", "sampling_seed")])
def test_every_turn_of_an_episode_has_its_own_repeatable_seed(engine, parameter):
    async def echo(request_id, sampling_params):
        return sampling_params[parameter]

    async def episode(seed):
        _SAMPLE.set(_Sample(Draw(seed=seed), [], "loop", None, seeded=True))
        shared = {"temperature": 1.0}
        return [await _with_seeds(echo, engine)("id", sampling_params=shared) for _ in range(3)]

    first, again, other = (asyncio.run(episode(seed)) for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 6
