"""Rewards that other trainers get wrong. z-scores use the sample std."""

import math

import numpy as np
import pytest
import torch

from grpo_plugins import ConfigError, DataError, Groups, Method
from grpo_plugins.api.groups import Batch

GRPO = Method.from_recipe("grpo")
HALF = math.sqrt(0.5)


def one_group(rewards, method=GRPO, **kwargs):
    return method.advantages(rewards, ["prompt"] * len(rewards), **kwargs).tolist()


def near(values, tolerance=1e-3):
    return pytest.approx(values, abs=tolerance)


@pytest.mark.parametrize("size", [6, 8, 16, 64])
@pytest.mark.parametrize("config", [{}, {"estimator": "dr_grpo"}, {"options": {"zscore": {"std": "batch", "eps": 0}}}])
def test_float32_ties_are_exactly_zero(size, config):
    rewards = (torch.arange(101) / 100).repeat_interleave(size)
    assert not Method.from_config(config).advantages(rewards, torch.arange(101).repeat_interleave(size)).any()


def test_tie_under_dual_anchor():
    mdp = Method.from_recipe("mdp_grpo")
    assert one_group(torch.full((8,), 0.8), mdp, columns={"n_constraints": [5] * 8}) == [0] * 8
    assert one_group([0] * 4, mdp, columns={"n_constraints": [4] * 4}) == near([-0.3687] * 4, 1e-4)


def test_the_mean_of_a_tie_is_the_reward():
    rewards = torch.full((6,), 0.7, dtype=torch.float64)
    assert Groups(Batch(rewards, rewards > 0), rewards, torch.arange(6)[None]).mean.item() == 0.7


def test_a_member_at_the_mean_has_no_sign():
    assert one_group([0.1, 0.2, 0.3])[1] == 0


def test_tie_but_for_rounding():
    rewards = torch.full((8,), 0.3)
    rewards[0] = torch.nextafter(rewards[0], torch.tensor(1.0))
    assert one_group(rewards) == [0] * 8


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([1, 1.00001], [-0.6195, 0.6195]),
        (torch.tensor([1, 1, 1, 1.0078125], dtype=torch.bfloat16), [-0.5, -0.5, -0.5, 1.5]),
        (torch.tensor([0.0, 1, 2]) + 1e7, [-1, 0, 1]),
        ([0, 0, 0, 1e20], [-0.5, -0.5, -0.5, 1.5]),
        ([0.7], [0]),
        ([1, 0, None, 1], [0.577, -1.155, 0, 0.577]),
        (np.array([1, 0, np.nan, 1]), [0.577, -1.155, 0, 0.577]),
        ([None, None], [0, 0]),
        ([True, False], [HALF, -HALF]),
        ([], []),
    ],
)
def test_one_group(rewards, expected):
    assert one_group(rewards) == near(expected)


def test_unscored_rows_are_counted():
    estimate = GRPO.estimate([1, 0, None, math.nan], [0] * 4)
    assert estimate.metrics["grpo/unscored_rows"] == 2
    assert estimate.scored.tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    "ids",
    [
        list("babab"),
        [7, -1, 7, -1, 7],
        torch.tensor([1, 0, 1, 0, 1]),
        list(torch.tensor([1, 0, 1, 0, 1])),
        [1, "1"] * 2 + [1],
    ],
)
def test_uneven_shuffled_groups(ids):
    assert GRPO.advantages([5, 1, 5, 3, 5], ids).tolist() == near([0, -HALF, 0, HALF, 0])


def test_a_filler_leaves_the_baseline():
    assert one_group([100, 1, 0], lengths=[0, 3, 3]) == near([0, HALF, -HALF])


def test_an_episode_with_several_outputs_is_one_sample():
    assert one_group([1, 1, 0, 1], episode_ids="aaba") == near([HALF, HALF, -HALF, HALF])


def test_an_episodes_reward_that_the_estimator_would_not_see_is_refused():
    assert one_group([0, 1, 0], episode_ids="aab") == near([HALF, HALF, -HALF])
    for rewards in ([1, 0, 0], [0.5, 1, 0], [-1, 1, 0]):
        with pytest.raises(DataError, match="Rows 0 and 1 are one episode"):
            one_group(rewards, episode_ids="aab")


def test_episode_ids_need_only_differ_within_a_group():
    advantages = GRPO.advantages([1, 0, 0, 0, 1], "aabbb", episode_ids=[0, 1, 0, 0, 1])
    assert advantages.tolist() == near([HALF, -HALF, -HALF, -HALF, HALF])


def test_batch_std_spans_groups_of_every_size():
    method = Method.from_config({"options": {"zscore": {"std": "batch", "eps": 0}}})
    std = torch.tensor([0.0, 2, 1, 1, 4]).std().item()
    assert method.advantages([0, 2, 1, 1, 4], "aabbb").tolist() == near([v / std for v in (-1, 1, -1, -1, 2)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: one_group([0, math.inf]), "Row 1 has the reward inf"),
        (lambda: GRPO.advantages([0, 1], [0]), "group_ids has 1 entries for 2 rows"),
        (lambda: GRPO.advantages([0, 1], [0, None]), "no id at row 1"),
        (lambda: GRPO.advantages([0, 1], [[0], [0]]), "hashable"),
        (lambda: one_group([[0, 1]]), r"shape \[1, 2\]"),
        (lambda: one_group(["right", "wrong"]), "one number per row"),
        (lambda: one_group([0, 1], lengths=[1, -1]), "Row 1 has the length -1"),
        (lambda: one_group([0, 1], Method.from_recipe("mdp_grpo")), "column 'n_constraints'"),
        (lambda: one_group([0, 1], Method.from_recipe("mdp_grpo"), columns={"n_constraints": [1, None]}), "Row 1"),
        (lambda: one_group([0, 3], Method.from_recipe("mdp_grpo"), columns={"n_constraints": [3, 3]}), r"in \[0, 1\]"),
        (lambda: one_group([0, 1], Method.from_recipe("dapo", response_budget=10)), "`lengths`"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(DataError, match=message):
        call()


def test_overlong_follows_the_paper():
    config = {"shapers": ["overlong"], "estimator": "dr_grpo"}
    advantages = one_group(
        [1] * 5, Method.from_config(config, response_budget=20480), lengths=[9, 16384, 18432, 20480, 30000]
    )
    assert [value - advantages[0] for value in advantages] == near([0, 0, -0.5, -1, -1])
    with pytest.raises(ConfigError, match="response_budget"):
        one_group([1], Method.from_config(config), lengths=[1])


def test_mask_truncated_keeps_the_reward_in_the_baseline():
    method = Method.from_config({"shapers": ["mask_truncated"], "estimator": "dr_grpo"})
    estimate = method.estimate([0, 1, 1, 1], [0] * 4, truncated=[True, False, False, False])
    assert estimate.advantages.tolist() == [0, 0.25, 0.25, 0.25]
    assert estimate.muted.tolist() == [True, False, False, False]


def test_prospect_alone_shapes_advantages():
    method = Method.from_config({"estimator": "dr_grpo", "advantage_shapers": ["prospect"]})
    assert one_group([0, 1], method) == near([-2 * math.tanh(0.4), 1.25 * math.tanh(0.4)], 1e-9)


def test_metrics():
    rewards = [1, 1, 0, 0, 0, 1, 0.25, 0.25]
    metrics = Method.from_recipe("mdp_grpo").estimate(rewards, "aabbccdd", columns={"n_constraints": [4] * 8}).metrics
    shares = [metrics[f"grpo/{name}_share"] for name in ("tied", "all_right", "all_wrong", "tied_with_signal")]
    assert shares == near([3 / 4, 1 / 4, 1 / 4, 2 / 3])
