from collections import Counter
from dataclasses import replace

import pytest
from support.plugins import registry_with

from grpo_plugins import DataError, Draw, Method, PluginError, Prompt


def says(text):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]


def prompt(size, *rephrasings, **kwargs):
    return Prompt(says("original"), size, columns={"rephrasings": [says(text) for text in rephrasings]}, **kwargs)


@pytest.mark.parametrize(
    ("size", "expected"),
    [(1, [1]), (2, [0.1, 1]), (4, [0.1, 0.4, 0.7, 1]), (6, [0.1, 0.4, 0.7, 1, 0.1, 0.4]), (8, [0.1, 0.4, 0.7, 1] * 2)],
)
def test_multi_temperature_takes_any_group_size(size, expected):
    assert [draw.temperature for draw in Method.from_recipe("mdp_grpo").draws(prompt(size))] == expected


def test_rephrase_draws_the_group_size_for_each_wording():
    method = Method.from_recipe("ta_grpo")
    draws = method.draws(prompt(8, "a", "b", "c", "one too many"))
    assert Counter((draw.messages or says("original"))[1]["content"] for draw in draws) == dict.fromkeys(
        ["original", *"abc"], 8
    )
    assert method.group_factor == 4


def test_unusable_rephrasings_are_replaced_by_the_original_and_counted():
    asked = prompt(2, "far too long", "original", "", "a", "a", fits=lambda messages: len(messages[1]["content"]) < 9)
    assert Counter(draw.wording for draw in Method.from_recipe("ta_grpo").draws(asked)) == {0: 6, 1: 2}
    assert asked.reports == {"rephrasings_missing_share": pytest.approx(2 / 3)}


def test_rephrasings_must_be_message_lists():
    with pytest.raises(DataError, match="whole message lists"):
        Method.from_recipe("ta_grpo").draws(Prompt(says("x"), 2, columns={"rephrasings": ["bare text"]}))


@pytest.mark.parametrize("order", [1, -1])
def test_samplers_compose_in_either_order(order):
    options = {"multi_temperature": {"temperatures": [0.5, 1], "own_temperature": True}, "rephrase": {"n": 1}}
    method = Method.from_config({"samplers": ["rephrase", "multi_temperature"][::order], "options": options})
    assert [(d.wording, d.temperature) for d in method.draws(prompt(2, "a"))] == [(0, 0.5), (0, 1), (1, 0.5), (1, 1)]


def test_each_draw_has_its_own_repeatable_seed():
    def seeds(seed):
        return [draw.seed for draw in Method.from_recipe("ta_grpo").draws(prompt(8, "a", seed=seed))]

    assert seeds(1) == seeds(1)
    assert len({*seeds(1), *seeds(2)}) == 64


def run_rounds(sampler):
    method = Method.from_config({"samplers": [sampler.__name__]}, registry=registry_with(samplers=[sampler]))
    asked = prompt(2)
    while draws := method.draws(asked):
        asked.results += [(draw, 0.0) for draw in draws]
    return asked.results


def test_rounds_go_on_until_no_draw_comes_back():
    def up_to_five(prompt, draws):
        return draws or [Draw()] * (len(prompt.results) < 5)

    assert len({draw.seed for draw, _ in run_rounds(up_to_five)}) == 5


def test_a_sampler_that_never_ends_is_stopped():
    def endless(prompt, draws):
        return [Draw()] * 100

    with pytest.raises(PluginError, match="endless asked for more than"):
        run_rounds(endless)


def test_an_undeclared_temperature_would_go_uncorrected():
    def cold(prompt, draws):
        return [replace(draw, temperature=0.5) for draw in draws]

    with pytest.raises(PluginError, match="must declare temperatures"):
        run_rounds(cold)
