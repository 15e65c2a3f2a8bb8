"""The adaptive sampler: its budget, where it spends, what it remembers, and what it does to the gradient."""

from itertools import product
from math import prod
from random import Random

import numpy as np
import pytest
import torch
from support.plugins import registry_with

from grpo_plugins import ConfigError, Method, PluginError, Prompt, declare
from grpo_plugins.api.pool import Pool
from grpo_plugins.hosts.common.prompt_history import PromptHistory, content_key

METHOD = Method.from_recipe("adaptive_grpo")


def visit(rates, history, random, size=8, method=METHOD):
    pool = Pool(size * len(rates), history)
    while any(counts := method.allocate(pool)):
        for rewards, rate, count in zip(pool.rewards, rates, counts, strict=True):
            rewards += [float(random.random() < rate) for _ in range(count)]
    return pool


@pytest.mark.parametrize("seed", range(20))
def test_it_spends_the_budget_exactly_and_within_the_bounds(seed):
    random = Random(seed)
    options = {"first_share": random.random(), "max_factor": random.choice([1, 1.3, 4]), "decay": random.random() * 0.9}
    method = Method.from_config({"samplers": ["adaptive"], "options": {"adaptive": options}})
    rates, size = [random.choice([0, 0.1, 0.5, 1]) for _ in range(random.randint(1, 40))], random.randint(3, 16)
    history = torch.zeros(len(rates), 2)
    for _ in range(3):
        sizes = visit(rates, history, random, size, method).drawn
        assert sizes.sum() == size * len(rates)
        assert 2 <= sizes.min() <= sizes.max() < options["max_factor"] * size + 1


def test_a_first_round_and_then_the_history_move_draws_to_prompts_that_split():
    rates, history, random = [0.5] * 32 + [0] * 48 + [1] * 48, torch.zeros(128, 2), Random(0)
    first, _, third = (visit(rates, history, random).drawn.double() for _ in range(3))
    assert first[:32].mean() > 3 * first[32:].mean()
    assert third[32:].max() == 2
    assert METHOD.allocate(Pool(8 * 128, history))[:32] > [4] * 32


def test_a_prompt_that_long_tied_wins_its_draws_back():
    history, random = torch.zeros(8, 2), Random(0)
    for _ in range(200):
        assert visit([0] + [0.5] * 7, history, random).drawn[0] >= 2
    assert max(visit([0.5] * 8, history, random).drawn[0] for _ in range(5)) >= 8


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (0.25, 0.5)])
def test_any_two_reward_levels_are_treated_alike(low, high):
    def second_round(low, high):
        pool = Pool(24, torch.zeros(3, 2))
        METHOD.allocate(pool)
        pool.rewards = [[low] * 4, [low, high, high, low], [high] * 4]
        return METHOD.allocate(pool)

    assert second_round(low, high) == second_round(0, 1) == [0, 12, 0]


def test_failed_draws_cost_budget_and_are_no_evidence():
    pool = Pool(16, torch.zeros(2, 2))
    while any(METHOD.allocate(pool)):
        pass
    assert pool.drawn.tolist() == [8, 8]
    assert not pool.history.any()


def test_the_expected_gradient_of_a_prompt_keeps_its_direction():
    """Over every outcome of a softmax policy with two right and two wrong responses, beside a tied prompt."""
    logits = torch.tensor([0.3, -1.0, 0.8, 0.1], dtype=torch.float64, requires_grad=True)
    chances, right = logits.softmax(0), [1.0, 1.0, 0.0, 0.0]
    scores = torch.eye(4) - chances.detach()
    expected, sizes = torch.zeros(4, dtype=torch.float64), set()
    for first in product(range(4), repeat=2):
        pool = Pool(6, torch.zeros(2, 2))
        assert METHOD.allocate(pool) == [2, 2]
        pool.rewards = [[1.0, 1.0], [right[response] for response in first]]
        more = METHOD.allocate(pool)[1]
        sizes.add(2 + more)
        for second in product(range(4), repeat=more):
            drawn = [*first, *second]
            advantages = METHOD.advantages([right[response] for response in drawn], [0] * len(drawn))
            weights = METHOD.weights([1] * len(drawn), [0] * len(drawn))
            expected += prod(chances.detach()[drawn]) * ((weights * advantages) @ scores[drawn])
    (true,) = torch.autograd.grad(chances[:2].sum(), logits)
    assert len(sizes) > 1
    assert torch.cosine_similarity(expected, true, dim=0) == pytest.approx(1, abs=1e-12)


def test_later_samplers_edit_the_allocated_draws():
    method = Method.from_config({"samplers": ["adaptive", "multi_temperature"]})
    prompt = Prompt([], group_size=8)
    prompt.results += [(draw, 0.0) for draw in method.draws(prompt, 3)]
    assert method.draws(prompt, 0) == []
    assert [draw.temperature for draw in method.draws(prompt, 2)] == [1.0, 0.1]
    with pytest.raises(ConfigError, match="pass count="):
        method.draws(prompt)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"samplers": ["adaptive"], "dynamic_sampling": {}}, "fixed budget"),
        ({"samplers": ["adaptive"], "options": {"adaptive": {"min_size": 8}}}, "nothing to share out"),
    ],
)
def test_settings_that_defeat_it(block, message):
    with pytest.raises(ConfigError, match=message):
        Method.from_config(block).allocate(Pool(16, torch.zeros(2, 2)))


@pytest.mark.parametrize(
    ("counts", "message"),
    [([1, 1], "not 1 to 4"), ([0, 0], "not 1 to 4"), ([3, -1], "-1 draws"), ([1.0, 1.0], "whole number"), ([1], "per")],
)
def test_an_allocator_that_breaks_its_contract(counts, message):
    @declare(allocates=True)
    def greedy(pool):
        return torch.tensor(counts)

    method = Method.from_config({"samplers": ["greedy"]}, registry=registry_with(samplers=[greedy]))
    pool = Pool(4, torch.zeros(2, 0))
    with pytest.raises(PluginError, match=message):
        while any(method.allocate(pool)):
            pass


def test_history_is_keyed_by_content():
    def message(image):
        return [{"role": "user", "content": [{"image": np.full((2, 2), image)}, {"text": "What is it?"}]}]

    assert content_key([{"role": "user", "content": "a"}]) == content_key([{"content": "a", "role": "user"}])
    assert content_key(message(1)) == content_key(message(1)) != content_key(message(2))


def test_history_survives_a_round_trip():
    history = PromptHistory(2)
    history.write([5, 2**64 - 1, 5], torch.tensor([[1.0, 2], [3, 4], [5, 6]]))
    assert len(history.entries()[0]) == 0  # until the step has finished
    history.finish_step()
    for table in (history, PromptHistory(2, *history.entries())):
        assert table.read([2**64 - 1, 7, 5]).tolist() == [[3, 4], [0, 0], [5, 6]]
