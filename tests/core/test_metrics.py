import pytest
import torch

from grpo_plugins import Method
from grpo_plugins.hosts.common.metrics import gradient_by_solve_rate, pass_at_k_metrics
from grpo_plugins.hosts.common.outcomes import Columns
from grpo_plugins.hosts.common.rollout_plan import ScoredRows, plan_rollout
from grpo_plugins.hosts.common.source_metrics import group_totals, source_metrics


def test_pass_at_k_is_the_unbiased_estimate_for_each_source():
    metrics = pass_at_k_metrics([("a/b", 4, 1), ("c", 3, 0), ("c", 6, 6)])
    expected = {"a/b/pass@1": 0.25, "a/b/pass@2": 0.5, "a/b/pass@4": 1} | {f"c/pass@{k}": 0.5 for k in (1, 2, 3)}
    assert metrics == pytest.approx({f"grpo/val/{name}": value for name, value in expected.items()})


@pytest.mark.parametrize("wrong", [0.0, -1.0])
def test_gradient_mass_goes_to_the_band_of_the_groups_solve_rate(wrong):
    rewards = torch.tensor([1, *[wrong] * 4, 1, wrong, torch.nan, 1, 1], dtype=torch.float64)
    groups, pull = torch.tensor([0] * 5 + [1] * 3 + [2] * 2), torch.tensor([2, 1, 1, 1, 1, 1, 1, 9, 0, 0.0])
    shares = gradient_by_solve_rate(rewards, groups, ~rewards.isnan(), pull.double())
    assert [name.rpartition("/")[2] for name in shares] == ["0-20", "20-40", "40-60", "60-80", "80-100"]
    assert list(shares.values()) == [0, 0.75, 0.25, 0, 0]
    assert gradient_by_solve_rate(rewards, groups, ~rewards.isnan(), 0 * pull) == {}


def planned(shaper, lengths, trained, own=None):
    """Right answers in one group, with a budget of 100 tokens."""
    method, count = Method.from_config({"shapers": [shaper]}, response_budget=100), len(lengths)
    lengths, own = torch.tensor(lengths), own and torch.tensor(own)
    known = [0] * count, lengths, lengths == 100, Columns([{}] * count, []), [1.0] * count, torch.zeros(count)
    rows = ScoredRows(torch.ones(count).double(), *known, torch.tensor(trained), own_tokens=own)
    return plan_rollout(method, rows, 1, False, 1)


@pytest.mark.parametrize("shaper", ["overlong", "group_length"])
def test_a_length_is_the_models_own_tokens_whatever_a_tool_adds_or_rejection_takes(shaper):
    assert not planned(shaper, [12, 98], [10, 10]).estimate.advantages.any()
    assert not planned(shaper, [95, 98], [95, 30], own=[95, 95]).estimate.advantages.any()
    assert planned(shaper, [98, 98], [10, 95]).estimate.advantages.sign().tolist() == [1, -1]


def test_length_and_truncation_are_logged_under_any_method():
    metrics = planned("overlong", [100, 20, 20, 20], [50, 20, 20, 10]).metrics
    assert (metrics["grpo/length"], metrics["grpo/truncated_share"]) == (25, 0.25)


def test_each_source_has_the_means_of_its_own_samples():
    groups = [
        group_totals("a/b", 1, [1, 0, 0.5], [2, 4, 6], [{"score": 1, "acc": True, "why": "text"}, {"acc": 0}, {}]),
        group_totals("a/b", 0, [0.5], [4], [{"style": 3, "steps": [1, 2], "lost": float("nan")}]),
        group_totals("down", 4, [], [], []),
    ]
    expected = {"reward": 0.5, "accuracy": 0.5, "length": 4, "tied_share": 0.5, "failed_rows": 1, "reward/style": 3}
    expected = {f"grpo/source/a/b/{name}": value for name, value in expected.items()}
    assert source_metrics(groups) == expected | {"grpo/source/down/failed_rows": 4}
