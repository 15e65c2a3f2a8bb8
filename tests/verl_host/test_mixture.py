"""Batches follow the weights: in the draws, and in verl's own loop of dropping and refilling."""

import random
from collections import Counter, defaultdict

import pytest
import transfer_queue as tq
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from grpo_plugins import GrpoError, Method
from grpo_plugins.core.config import DynamicSampling
from grpo_plugins.hosts.common.mixture import Mixture, apportion
from grpo_plugins.hosts.common.prompt_history import PromptHistory
from grpo_plugins.hosts.common.selection import WIDTH, PromptChooser
from grpo_plugins.hosts.verl.rollout.buffer import TIED_AT
from grpo_plugins.hosts.verl.sources.buffer import AsyncMixingBuffer, MixingBuffer
from grpo_plugins.hosts.verl.sources.feed import mixed_prompts

ROWS, WEIGHTS = {"a": range(50), "b": range(50, 57), "c": range(57, 100)}, {"a": 5, "b": 2, "c": 1}


def mixture(weights=WEIGHTS, shuffle=True, seed=1):
    return Mixture(ROWS, weights, shuffle, seed)


def draw(mixed, count):
    mixed.send(range(count), sources := mixed.next_sources(count))
    return [mixed.next_row(source) for source in sources]


@pytest.mark.parametrize("seed", range(5))
def test_every_stretch_of_prompts_is_close_to_the_weights(seed):
    chance = random.Random(seed)
    weights = {name: chance.choice([0.01, 0.3, 1, 7]) for name in "abcd"}
    sources = apportion(2000, weights, {})
    for start in range(0, 1900, 37):
        found = Counter(sources[start : start + 64])
        assert all(abs(found[name] - 64 * weight / sum(weights.values())) < 2.5 for name, weight in weights.items())


def test_each_source_makes_whole_passes_in_new_orders():
    mixed = mixture()
    first, second = ([mixed.next_row("b") for _ in range(7)] for _ in range(2))
    assert sorted(first) == sorted(second) == list(ROWS["b"]) and first != second
    assert [mixture(shuffle=False).next_row("c")] == [57]


@pytest.mark.parametrize("seed", [1, None])
def test_a_resumed_mixture_goes_on_as_if_it_had_not_stopped(seed):
    mixed, resumed = mixture(seed=seed), mixture(seed=seed)
    draw(mixed, 45)
    state, rest = mixed.state_dict(), draw(mixed, 200)
    resumed.load_state_dict(state)
    assert draw(resumed, 200) == rest


def test_new_weights_hold_at_once_and_keep_each_sources_place():
    mixed, resumed = mixture(), mixture({"a": 1, "b": 1, "c": 2})
    seen = draw(mixed, 40)
    resumed.load_state_dict(mixed.state_dict())
    assert Counter(resumed.next_sources(8)) == {"a": 2, "b": 2, "c": 4}
    assert not {row for row in draw(resumed, 40) if row not in ROWS["b"]} & set(seen)


@pytest.mark.parametrize("samplers", [[], ["mopps"]])
def test_a_sampler_that_chooses_prompts_cannot_shift_the_mixture(samplers):
    dataset = [{"raw_prompt": [f"question {row}"], "data_source": name} for name in ROWS for row in ROWS[name]]
    chooser = PromptChooser(Method.from_config({"samplers": samplers}), PromptHistory(WIDTH)) if samplers else None
    sources = mixture().next_sources(16)
    batch = mixed_prompts(mixture(), dataset, sources, chooser, 1, 0)
    assert list(batch["data_source"]) == sources and Counter(sources) == {"a": 10, "b": 4, "c": 2}
    assert len({prompt[0] for prompt in batch["raw_prompt"]}) == 16


@pytest.fixture
def steps(monkeypatch):
    """verl's buffer over a queue in memory, in which groups finish at random and tie at their source's rate."""
    queue, chance = defaultdict(dict), random.Random(0)
    monkeypatch.setattr(tq, "kv_clear", lambda keys, partition_id: [queue[partition_id].pop(k, None) for k in keys])
    for name in ("kv_batch_get", "kv_batch_put"):
        monkeypatch.setattr(tq, name, lambda *_: None)

    def run(buffer_class, tie_rates, count):
        def finish_some():
            for uid, tag in list(queue["train"].items()):
                if tag.get("status") == "running" and chance.random() < 0.5:
                    tied = chance.random() < tie_rates[uid[-1]]
                    tag["status"], queue["train"][f"{uid}_0_0"] = "finished", {TIED_AT: 0.0} if tied else {}
            return queue

        def send(prompts):
            sources = buffer.next_sources(prompts)
            uids = [f"{step:03d}-{buffer.prompts + number:04d}-{name}" for number, name in enumerate(sources)]
            buffer.mixture.send(uids, sources)
            buffer.prompts += prompts
            queue["train"] |= {uid: {"is_prompt": True, "status": "running", "global_steps": step} for uid in uids}

        monkeypatch.setattr(tq, "kv_list", finish_some)
        stock = ReplayBuffer("sync", {}, None, "wait", {}, 0, send, "acc", 16, 1)
        buffer, step = buffer_class(stock, DynamicSampling(), 16, lambda: None), 0
        buffer.mixture = mixture()
        if buffer_class is AsyncMixingBuffer:
            send(16)
        for step in range(1, count + 1):
            send(16)
            batch, _ = buffer.sample(global_steps=step, partition_id="train", batch_size=16)
            tq.kv_clear(batch.keys, "train")
            trained, metrics = Counter(key[-5] for key in batch.keys), buffer.finish_step()
            assert all(metrics[f"grpo/source/{name}/share"] == trained[name] / 16 for name in WEIGHTS)
            assert buffer.mixture.in_flight.keys() == {uid for uid, tag in queue["train"].items() if "status" in tag}
            yield trained

    return run


def test_under_dynamic_sampling_each_batch_has_exactly_its_shares(steps):
    assert list(steps(MixingBuffer, {"a": 0.7, "b": 0, "c": 0.5}, 20)) == [{"a": 10, "b": 4, "c": 2}] * 20


def test_an_asynchronous_trainer_is_never_further_from_the_weights_than_the_prompts_in_flight(steps):
    trained = Counter()
    for number, batch in enumerate(steps(AsyncMixingBuffer, {"a": 0.7, "b": 0, "c": 0.5}, 40), start=1):
        trained += batch
        assert all(abs(trained[name] - 2 * weight * number) <= 10 for name, weight in WEIGHTS.items())


@pytest.mark.parametrize("buffer_class", [MixingBuffer, AsyncMixingBuffer])
def test_a_source_that_always_ties_is_named(steps, buffer_class):
    with pytest.raises(GrpoError, match=r"lower sources\.c\.weight"):
        list(steps(buffer_class, {"a": 0, "b": 0, "c": 1}, 40))
