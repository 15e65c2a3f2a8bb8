"""The field's methods, against values worked out by hand or by brute force."""

import itertools
import math
import random
import statistics
from collections import Counter

import pytest
import torch

from grpo_plugins import ConfigError, Method
from grpo_plugins.hosts.common.prompt_history import PromptHistory
from grpo_plugins.hosts.common.selection import WIDTH, PromptChooser


def gradient(method, probs, advantage, old=None, sampler=None, **more):
    """Of the summed loss by each log-prob, for one response."""
    new, old, sampler = (torch.tensor([p or probs], dtype=torch.float64).log() for p in (probs, old, sampler))
    new.requires_grad_()
    advantages, mask = torch.tensor([advantage]), torch.ones_like(new)
    method.loss(new, old, advantages, mask, torch.ones(1), rollout_log_probs=sampler, **more)[0].backward()
    return new.grad[0].tolist()


def test_gspo_clips_a_whole_response_at_its_narrow_band():
    gspo = Method.from_recipe("gspo")
    assert gradient(gspo, [0.4, 0.1], 1, old=[0.2, 0.2]) == pytest.approx([-1, -1])  # the ratios cancel
    assert gradient(gspo, [0.2002, 0.2], 1, old=[0.2, 0.2]) == [0, 0]
    assert gradient(gspo, [0.2002, 0.2], -1, old=[0.2, 0.2]) == pytest.approx([1.001**0.5] * 2)


def test_cispo_and_scale_rl_keep_a_capped_gradient():
    assert gradient(Method.from_recipe("cispo"), [0.9, 0.01], 1, old=[0.1, 0.1]) == pytest.approx([-1.2, -0.1])
    assert gradient(Method.from_recipe("scale_rl"), [0.9, 0.3], 1, sampler=[0.1, 0.1]) == pytest.approx([-5, -3])


def test_dppo_holds_back_a_large_move_in_probability_and_not_a_large_ratio():
    dppo, moved = Method.from_recipe("dppo"), {"probs": [0.9, 0.01, 0.3], "sampler": [0.6, 0.001, 0.6]}
    assert gradient(dppo, advantage=1, **moved) == pytest.approx([0, -10, -0.5])
    assert gradient(dppo, advantage=-1, **moved) == pytest.approx([1.5, 10, 0])
    assert gradient(dppo, [0.54, 0.56], 1, sampler=[0.4, 0.4]) == pytest.approx([-1.35, 0])


def test_dppo_sums_over_tokens():
    dppo = Method.from_recipe("dppo", response_budget=10)
    assert dppo.weights([1, 3]).tolist() == dppo.weights([9, 10]).tolist() == [0.05, 0.05]


def test_deepseeks_kl_has_the_true_kls_expected_gradient():
    logits = torch.tensor([0.3, -1.0, 0.8], dtype=torch.float64, requires_grad=True)
    old, reference = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3]], dtype=torch.float64).log()
    new = logits.log_softmax(0)
    rows = [values[:, None] for values in (new, old, reference)]
    method = Method.from_recipe("deepseek_v32")
    loss, _ = method.loss(*rows[:2], torch.zeros(3), torch.ones(3, 1), old.exp(), rows[2], rows[1])
    true = 0.001 * (new.exp() * (new - reference)).sum()
    torch.testing.assert_close(*(torch.autograd.grad(value, logits, retain_graph=True)[0] for value in (loss, true)))


@pytest.mark.parametrize(
    ("config", "advantage", "weights"),
    [
        ({"rollout_weight_cap": 2}, 1, [0.25, 1, 2]),
        ({"corrections": ["icepop"]}, 1, [0, 1, 4]),
        ({"corrections": ["sequence_band"]}, 1, [0.25, 1, 4]),  # their geometric mean is 1
        ({"corrections": ["sequence_band"], "options": {"sequence_band": {"high": 0.9999}}}, 1, [0, 0, 0]),
        ({"corrections": ["off_policy_mask"], "rollout_weight_cap": 2}, -1, [0.25, 1, 2]),
    ],
)
@pytest.mark.parametrize("loss", ["ppo", "sequence_clip", "clipped_weight", "soft_gate"])
def test_a_correction_weights_any_loss(config, advantage, weights, loss):
    found = gradient(Method.from_config(config | {"loss": loss}), [0.2] * 3, advantage, sampler=[0.8, 0.2, 0.05])
    assert found == pytest.approx([-advantage * weight for weight in weights])


def test_the_off_policy_mask_drops_only_stale_negative_responses():
    method = Method.from_config({"corrections": ["off_policy_mask"]})
    assert [gradient(method, [0.2], advantage, sampler=[0.4]) for advantage in (1, -1)] == [[-1], [0]]


@pytest.mark.parametrize(
    "config",
    [
        {"corrections": ["icepop"], "rollout_weight_cap": 2},
        {"corrections": ["icepop", "sequence_band"]},
        {"corrections": ["icepop"], "loss": "divergence_mask"},
    ],
)
def test_the_sampler_is_corrected_for_only_once(config):
    with pytest.raises(ConfigError, match="Keep one of them"):
        Method.from_config(config)


def test_rl_zvp_spreads_a_tied_groups_signal_by_entropy():
    method, entropy = Method.from_recipe("rl_zvp"), torch.tensor([[2.0, 0.5]])
    signs = method.estimate([1, 1, 0, 0, 1, 0, 1], "aabbccd").columns["tie_sign"]
    assert signs.tolist() == [1, 1, -1, -1, 0, 0, 0]
    for sign, advantage, wanted in ((1, 0, [-0.2, -0.05]), (-1, 0, [0, 0.15]), (0, 1, [-1, -1])):
        found = gradient(method, [0.5, 0.5], advantage, entropy=entropy, columns={"tie_sign": [sign]})
        assert found == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("reward", "columns", "right_above", "sign"),
    [
        (0.25, {"acc": [0, 0]}, None, -1),  # credit for the format alone
        (1.5, {"acc": [False, False]}, None, -1),
        (-0.2, {"acc": [1, 1]}, None, 1),  # right, less a penalty
        (0.75, {}, None, -1),
        (10, {}, None, 1),
        (0.25, {"acc": [0, 0]}, 0, 1),
    ],
)
def test_a_tied_group_is_reinforced_only_if_it_is_right(reward, columns, right_above, sign):
    method = Method.from_config({"shapers": ["mark_ties"], "options": {"mark_ties": {"right_above": right_above}}})
    assert method.estimate([reward] * 2, "aa", columns=columns).columns["tie_sign"].tolist() == [sign] * 2


def test_rl_zvp_clips_higher():
    method, given = Method.from_recipe("rl_zvp"), {"entropy": torch.ones(1, 2), "columns": {"tie_sign": [0]}}
    assert gradient(method, [0.25, 0.26], 1, old=[0.2, 0.2], **given) == pytest.approx([-1.25, 0])


def test_pods_keeps_the_subset_with_the_most_variance():
    method, rng = (
        Method.from_config({"shapers": ["max_variance"], "options": {"max_variance": {"keep": 3}}}),
        random.Random(0),
    )
    for _ in range(30):
        rewards = [rng.choice([0, 1, rng.random()]) for _ in range(7)]
        found = method.estimate(rewards, [0] * 7)
        kept = list(itertools.compress(rewards, found.scored))
        assert len(kept) == 3
        assert statistics.variance(kept) == pytest.approx(
            max(map(statistics.variance, itertools.combinations(rewards, 3)))
        )
        assert found.advantages.sum() == pytest.approx(0, abs=1e-9)


def gdpo(*parts, **changes):
    block = Method.from_recipe("gdpo").config.model_dump() | {"options": {"decoupled": {"rewards": parts}}}
    return Method.from_config(block | changes, response_budget=10)


@pytest.mark.parametrize("parts", [(), ("acc",), ("acc", "acc"), ("acc", "style", "acc")])
def test_gdpo_needs_two_distinct_parts(parts):
    with pytest.raises(ConfigError, match="two or more parts of the reward, each once"):
        gdpo(*parts).advantages([1, 0], "aa", columns={"acc": [1, 0], "style": [0, 1]})


@pytest.mark.parametrize(
    ("style", "its_z_scores"),
    [
        ([0, None, 1, 0], [-(3**-0.5), 0, 2 * 3**-0.5, -(3**-0.5)]),
        ([math.nan, 5, 5, 5], [0] * 4),
        ([None, None, None, 1], [0] * 4),
        ([None] * 4, [0] * 4),
    ],
)
def test_a_missing_part_of_gdpo_adds_nothing_and_leaves_the_baseline(style, its_z_scores):
    method, right = gdpo("right", "style", advantage_shapers=[]), [1, 0, 1, 0]
    found = method.advantages(right, "aaaa", columns={"right": right, "style": style})
    wanted = [(value - 0.5) * 3**0.5 + z for value, z in zip(right, its_z_scores, strict=True)]
    assert found.tolist() == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("parts", [("acc", "style"), ("reward", "style")])
def test_a_length_penalty_counts_once_under_gdpo(parts):
    method = gdpo(*parts, shapers=["overlong"], advantage_shapers=[])
    found = method.advantages([1, 1], "aa", lengths=[2, 10], columns={"acc": [1, 1], "style": [0, 0]})
    assert found.tolist() == pytest.approx([0.5**0.5, -(0.5**0.5)], abs=1e-5)


def test_the_estimators_of_rloo_lite_ppo_gdpo_and_scale_rl():
    rewards, groups = [1, 0, 0, 1, 1], "aaabb"
    centred = torch.tensor([2 / 3, -1 / 3, -1 / 3, 0, 0], dtype=torch.float64)
    for recipe, wanted in (("rloo", 1.5), ("lite_ppo", 1 / statistics.stdev(rewards)), ("scale_rl", math.sqrt(3))):
        torch.testing.assert_close(
            Method.from_recipe(recipe).advantages(rewards, groups), wanted * centred, atol=1e-5, rtol=0
        )
    # The two rewards cancel in the second group, and only one of them varies in the first.
    parts = {"style": [9, 0, 1, 0, 1, 1], "acc": [1, 1, 0, 1, 0, 0]}
    found = gdpo("style", "acc").advantages([10, 1, 1, 1, 1, 1], "aabbcc", columns=parts)
    assert found[:4].tolist() == pytest.approx([2.5**0.5, -(2.5**0.5), 0, 0], abs=1e-4)
    assert found[4:].tolist() == [0, 0]  # exactly, so that they are skipped


def visits(samplers, rates, steps, batch=4):
    """The prompts of each step, where each prompt is solved at its rate."""
    history = PromptHistory(WIDTH)
    chooser, data, rng = (
        PromptChooser(Method.from_config({"samplers": samplers}), history),
        itertools.cycle(range(len(rates))),
        random.Random(0),
    )
    for step in range(1, steps + 1):
        chosen = chooser.choose(batch, lambda: (key := next(data), {"key": key}), len(rates), step, seed=0)
        for row in chosen:
            chooser.record(row["key"], [float(rng.random() < rates[row["key"]]) for _ in range(8)])
        history.finish_step()
        yield [row["key"] for row in chosen]


def test_a_solved_prompt_rests_for_four_turns_and_comes_back():
    counts = Counter(itertools.chain(*visits(["retire_solved"], [1, 0, 0, 0, 0, 0], steps=13)))
    assert (counts[0], counts[1]) == (2, 10)


def test_the_batch_is_full_even_when_every_prompt_is_retired():
    steps = list(visits(["retire_solved"], [1] * 6, steps=12))
    assert {len(set(chosen)) for chosen in steps} == {4}
    assert set(itertools.chain(*steps[6:])) == set(range(6))


@pytest.mark.parametrize(("decay", "first"), [(1.0, 0), (0.5, 1)])
def test_mopps_remembers_every_visit(decay, first):
    """Over all visits prompt 0 is solved half the time, and over the last eight, prompt 1 is."""
    options = {"mopps": {"decay": decay}}
    chooser = PromptChooser(Method.from_config({"samplers": ["mopps"], "options": options}), PromptHistory(WIDTH))
    for key, rates in enumerate([[0] * 8 + [100] * 8, [100] * 8 + [50] * 8]):
        for right in rates:
            chooser.record(key, [1] * right + [0] * (100 - right))
    data = itertools.count()
    assert chooser.choose(1, lambda: (key := next(data), {"key": key}), 2, step=1, seed=0) == [{"key": first}]


def test_a_history_that_was_saved_before_the_sums_of_earlier_visits_is_kept():
    saved = PromptHistory(17)
    saved.write([5], torch.ones(1, 17))
    saved.finish_step()
    assert PromptHistory(WIDTH, *saved.entries()).read([5]).tolist() == [[1] * 17 + [0, 0]]


@pytest.mark.parametrize("samplers", [["mopps"], ["retire_solved", "mopps"]])
def test_mopps_prefers_prompts_that_split_and_loses_none(samplers):
    late = Counter(itertools.chain(*list(visits(samplers, [0.5] * 8 + [0] * 12 + [1] * 12, steps=300))[100:]))
    assert sum(late[key] for key in range(8)) > 0.8 * late.total()
    assert len(late) == 32
