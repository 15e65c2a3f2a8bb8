"""Estimators for turns, against episodes that were worked out on paper."""

import math
import random
from statistics import fmean, stdev
from typing import get_args

import numpy as np
import pytest
import torch

from grpo_plugins import ConfigError, DataError, Method
from grpo_plugins.core.aggregation import Aggregation
from grpo_plugins.core.rehearsal import rehearse
from grpo_plugins.hosts.common.rules import verl_only_problems
from grpo_plugins.hosts.common.update_plan import plan_update

TURNS = {"reward": [[0, 1], [0, 0, 1], [0]], "state": [["hall", "door"], ["hall", "hall", "door"], ["hall"]]}


def method(estimator, options=None, **block):
    return Method.from_config(
        {"estimator": estimator, "options": {estimator: options or {}}, **block}, response_budget=10
    )


def per_turn(method, turns, groups=None, **more):
    rewards = [sum(each) for each in turns["reward"]]
    return method.estimate(rewards, groups or [0] * len(rewards), turns=turns, **more).per_turn


def test_turn_return_by_hand():
    # The returns to go are [1, 0.5], [2, 3, 3] and [0], and the episodes' mean return is 1.
    found = per_turn(Method.from_recipe("turn_return"), {"reward": [[0.5, 0.5], [-1, 0, 3], [0]]})
    assert found.tolist() == [[0, -0.5, 0], [1, 2, 2], [-1, 0, 0]]
    # Discounted, they are [0.5, 1], [0.25, 0.5, 1] and [0].
    assert per_turn(method("turn_return", {"gamma": 0.5}), TURNS).tolist() == [
        [0.25, 0.75, 0],
        [0, 0.25, 0.75],
        [-0.25, 0, 0],
    ]


def test_gigpo_by_hand():
    # Episodes: 1, 1, 0. In the hall the returns are 0.95, 0.9025, 0.95 and 0; at the door they tie.
    won, lost = 1 / math.sqrt(3), -2 / math.sqrt(3)
    hall = [(value - 0.700625) / 0.467620 for value in (0.95, 0.9025, 0)]
    expected = [[won + hall[0], won, 0], [won + hall[1], won + hall[0], won], [lost + hall[2], 0, 0]]
    np.testing.assert_allclose(per_turn(Method.from_recipe("gigpo"), TURNS), expected, atol=1e-5)
    centred = per_turn(method("gigpo", {"std": "none", "gamma": 1, "weight": 2}), TURNS)
    np.testing.assert_allclose(centred[:, 0], [1 / 3 + 0.5, 1 / 3 + 0.5, -2 / 3 - 1.5])


def random_episodes():
    rng = random.Random(0)
    groups = [group for group in range(6) for _ in range(2 + group % 3)]
    rng.shuffle(groups)
    rewards = [rng.choices([0, 0, 0.5, -1], k=rng.randint(1, 5)) for _ in groups]
    return groups, {"reward": rewards, "state": [rng.choices("abc", k=len(each)) for each in rewards]}


def test_gigpo_against_plain_loops_on_groups_of_several_sizes():
    def z(value, values):
        return (value - fmean(values)) / (stdev(values) + 1e-6) if len(values) > 1 else 0

    groups, turns = random_episodes()
    found = per_turn(method("gigpo"), turns, groups)
    steps = [
        (row, turn, (groups[row], turns["state"][row][turn]), sum(r * 0.95**k for k, r in enumerate(rewards[turn:])))
        for row, rewards in enumerate(turns["reward"])
        for turn in range(len(rewards))
    ]
    for row, turn, key, value in steps:
        totals = [sum(each) for each, group in zip(turns["reward"], groups, strict=True) if group == groups[row]]
        expected = z(sum(turns["reward"][row]), totals) + z(value, [step[3] for step in steps if step[2] == key])
        assert found[row, turn].item() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("estimator", ["gigpo", "turn_return"])
@pytest.mark.parametrize("row_has", ["the total", "its own", "its own, and no list"])
def test_a_row_for_each_turn_gives_the_same_advantages_and_weights(estimator, row_has):
    groups, turns = random_episodes()
    # The episodes' rows are interleaved.
    places = sorted((turn, row) for row, each in enumerate(turns["reward"]) for turn in range(len(each)))
    split = {name: [[lists[row][turn]] for turn, row in places] for name, lists in turns.items()}
    rewards = [sum(turns["reward"][row]) if row_has == "the total" else turns["reward"][row][n] for n, row in places]
    if row_has.endswith("no list"):
        del split["reward"]
    episodes, their_groups = [row for _, row in places], [groups[row] for _, row in places]
    whole = per_turn(method(estimator), turns, groups)
    found = method(estimator).estimate(rewards, their_groups, episode_ids=episodes, turns=split).per_turn
    np.testing.assert_allclose(found[:, 0], [whole[row, turn] for turn, row in places], atol=1e-12)

    for aggregation in get_args(Aggregation):
        weights = method(estimator, aggregation=aggregation).weights
        of_episode = weights([2 * len(each) for each in turns["reward"]], groups)
        np.testing.assert_allclose(weights([2] * len(places), their_groups, episode_ids=episodes), of_episode[episodes])


def test_a_row_is_skipped_only_if_all_its_turns_are_dead():
    turns = {"reward": [[1, -2, 1], [0, 0], [0]]}  # the first row's advantages, 0, -1 and 1, have a mean of 0
    estimate = method("turn_return").estimate([0, 0, 0], "aaa", turns=turns)
    assert plan_update(method("turn_return"), estimate, torch.tensor([3, 2, 1]), 1, True).rows().tolist() == [0]


def test_an_estimator_for_episodes_gives_each_turn_its_episodes_advantage():
    assert per_turn(method("dr_grpo"), {"reward": [[1, 1], [0]]}).tolist() == [[1, 1], [-1, 0]]


def test_what_a_shaper_changes_falls_on_the_last_turn():
    shaped = method("turn_return", shapers=["overlong", "mask_truncated"])
    found = per_turn(shaped, {"reward": [[1, 0], [1, 1], [0]]}, lengths=[10, 1, 1], truncated=[0, 0, 1])
    np.testing.assert_allclose(found, [[-2 / 3, -1 - 2 / 3], [2 - 2 / 3, 1 - 2 / 3], [0, 0]])


def test_unscored_and_dropped_rows_get_zeros():
    turns = {"reward": [[1, -1], [0], None, [1], [None, 0], [0, 0]]}
    estimate = method("turn_return", shapers=["drop_ties"]).estimate([0, 0, None, 1, None, 0], "aabbbb", turns=turns)
    assert estimate.per_turn.tolist() == [[0, 0], [0, 0], [0, 0], [0.5, 0], [0, 0], [-0.5, -0.5]]


@pytest.mark.parametrize(
    "key", [lambda n: {"at": [n]}, lambda n: np.array([n, 0]), lambda n: 2**60 + n, lambda n: torch.tensor(n), float]
)
def test_any_value_can_be_a_state(key):
    states = [[key(int(state == "door")) for state in each] for each in TURNS["state"]]
    assert per_turn(method("gigpo"), TURNS | {"state": states}).equal(per_turn(method("gigpo"), TURNS))


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ({"reward": [[0, 1], [0]]}, "needs each turn's 'state'"),
        ({"reward": [[0, 1], [0]], "state": [["a"], ["a"]]}, "Row 0 has 2 turns, but 1 values of their 'state'"),
        ({"reward": [[0.1, 1], [0]], "state": [[1, 2], [1]]}, "reward 1, but those of its turns add up to 1.1"),
        ({"reward": [[1], [0]], "state": ["ab", "a"]}, "one list a row"),
        ({"reward": [[1], ["x"]], "state": [[1], [1]]}, "must be a number, not 'x'"),
        ({"reward": [[1], [0]], "state": [["a"], [None]]}, "row 1 has no 'state'"),
        ({"reward": [[1], []], "state": [[1], []]}, "Row 1 has a reward, but no turn"),
        ({"reward": [[1]]}, "1 entries for 2 rows"),
    ],
)
def test_turns_that_do_not_line_up_are_refused(turns, message):
    with pytest.raises(DataError, match=message):
        method("gigpo").estimate([1, 0], "aa", turns=turns)


def test_rewards_that_could_be_totals_or_the_turns_own_are_refused():
    with pytest.raises(DataError, match="its total or what each turn earned"):
        method("turn_return").estimate([1, 1, 0], "aaa", episode_ids="xxy")


def test_what_cannot_take_an_advantage_for_each_turn_is_refused_before_a_run():
    with pytest.raises(ConfigError, match=r"gigpo gives each turn an advantage.* whiten"):
        rehearse(method("gigpo", advantage_shapers=["whiten"]))
    assert "gigpo reads an episode's turns" in next(verl_only_problems(method("gigpo"), "TRL"))
    assert method("zscore", shapers=["overlong"]).turn_readers == []


def test_an_episode_cannot_hide_its_length_in_earlier_outputs():
    method = Method.from_config({"shapers": ["group_length"], "estimator": "dr_grpo"})
    split = method.advantages([1, 1, 1, 1], [0] * 4, lengths=[90, 2, 5, 5], episode_ids="aabb")
    assert split[1::2].tolist() == method.advantages([1, 1], [0, 0], lengths=[92, 10]).tolist()
    assert split[1] < 0
