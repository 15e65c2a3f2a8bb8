"""`opd`, `grpo_opd` and `rlsd` with no host, against values worked out another way."""

import math

import pytest
import torch
from support.plugins import registry_with

from grpo_plugins import ConfigError, DataError, Method, PluginError, Positive, Tokens, declare
from grpo_plugins.hosts.common.rules import group_problems
from grpo_plugins.hosts.common.savings import gradient_on_dead_rows
from grpo_plugins.losses.ppo import ppo
from grpo_plugins.testing import check_plugin


def credit(method, advantages, gaps, **more):
    """The advantage that each token was trained with, and the metrics."""
    gaps = torch.tensor(gaps)
    log_probs, ones = torch.full_like(gaps, -5, requires_grad=True), torch.ones_like(gaps)
    loss, metrics = method.loss(log_probs, log_probs, advantages, ones, ones[:, 0], teacher_log_probs=gaps - 5, **more)
    loss.backward()
    return pytest.approx((-log_probs.grad).flatten().tolist(), abs=1e-6), metrics


def test_opds_expected_gradient_is_that_of_the_reverse_kl():
    logits, teacher = torch.randn(2, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    student, teacher = logits.requires_grad_().log_softmax(0)[:, None], teacher.log_softmax(0)[:, None]
    chances, ones = student.detach().exp()[:, 0], torch.ones(7, 1)
    loss, _ = Method.from_recipe("opd").loss(student, student, ones, ones, chances, teacher_log_probs=teacher)
    kl = (student.exp() * (student - teacher)).sum()
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, retain_graph=True) for each in (loss, kl)))


def test_distill_adds_the_gap_to_the_advantage_and_logs_the_reverse_kl():
    assert credit(Method.from_recipe("opd"), [9.0], [[1.0, -4.0]])[0] == [1, -4]
    method = Method.from_config({"loss": "distill", "options": {"distill": {"beta": 0.5, "clamp": 3}}})
    found, metrics = credit(method, [2.0], [[1.0, -4.0]])
    assert (found, metrics["grpo/reverse_kl"]) == ([2.5, 0.5], 1.5)


def test_rlsd_scales_the_advantage_within_its_bounds_and_keeps_the_sign():
    gaps = [[math.log(1.1), 3, -3]] * 3
    expected = [2 * 1.05, 2 * 1.1, 2 * 0.9, -(0.5 + 0.5 / 1.1), -0.9, -1.1, 0, 0, 0]
    assert credit(Method.from_recipe("rlsd"), [2.0, -1.0, 0.0], gaps)[0] == expected
    decaying = Method.from_config({"loss": "teacher_weight", "options": {"teacher_weight": {"decay_steps": 2}}})
    assert [credit(decaying, [1.0], [[3.0]], step=step)[0] for step in (1, 2, 3, 9)] == [[1.1], [1.05], [1], [1]]


def test_opd_needs_no_reward_and_no_group():
    opd, mixed = Method.from_recipe("opd"), Method.from_recipe("grpo_opd")
    assert not opd.advantages([1, 0], "aa").any()
    assert (len([*group_problems(opd, "n", 1)]), len([*group_problems(mixed, "n", 1)])) == (0, 1)


@pytest.mark.parametrize("recipe", ["opd", "grpo_opd", "rlsd"])
def test_only_rlsd_skips_ties_and_each_needs_its_teacher(recipe):
    method = Method.from_recipe(recipe)
    assert bool([*gradient_on_dead_rows(method)]) == (recipe != "rlsd")
    with pytest.raises(DataError, match="needs `teacher_log_probs`"):
        method.loss(*torch.ones(4, 1, 2))


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"teacher": {"model": "big"}}, "grpo.teacher.model has no effect"),
        ({"loss": "distill", "kl": "k3", "kl_row_share": 0.5}, "rows that distill learns from"),
        ({"shapers": ["show_solution"]}, "show_solution has no effect"),
        ({"loss": "distill", "estimator": "dr_grpo", "options": {"distill": {"with_reward": False}}}, "dr_grpo has no"),
    ],
)
def test_a_setting_that_nothing_reads_is_refused(block, message):
    with pytest.raises(ConfigError, match=message):
        Method.from_config(block)


def hints(rewards, groups, columns, episodes=None, **options):
    options = {"show_solution": {"before": "<", "after": ">", **options}}
    method = Method.from_config({"shapers": ["show_solution"], "loss": "teacher_weight", "options": options})
    return method.estimate(rewards, groups, columns=columns, episode_ids=episodes).hints


def test_a_solution_is_shown_as_the_data_has_it():
    assert hints([1, 0, 1], "abc", {"ground_truth": ["x + 1", "", None]}) == ["<x + 1>", "", ""]
    assert hints([1, 0, 1], "abc", {"answer": [1234567, 0, None]}, column="answer") == ["<1234567>", "<0>", ""]
    assert hints([1, 1, 0], "aaa", {"ground_truth": ["7"] * 3}, episodes=[0, 0, 1]) == ["<7>"] * 3


def test_a_sibling_is_the_shortest_other_right_response():
    texts = {"response_text": ["long one", "no", "short", "right", "no", "no", "no"]}
    expected = ["<short>", "<short>", "<long one>", "", "<right>", "", ""]
    assert hints([1, 0, 1, 1, 0, 0, 0], "aaabbcc", texts, source="sibling") == expected
    assert check_plugin("shaper", "show_solution", options={"source": "sibling"})


@declare(teacher=True, ignores_advantages=True)
def bounded_gap(tokens: Tokens, *, scale: Positive = 2.0):
    """loss = ppo, with the advantage tanh((log pi_teacher - log pi_old) / scale)."""
    return ppo(tokens.with_advantages(((tokens.teacher_log_probs - tokens.old_log_probs) / scale).tanh()))


def test_an_outside_distillation_loss_passes_the_checks_and_gets_a_teacher():
    assert "follows_teacher" in check_plugin("loss", bounded_gap)
    method = Method.from_config({"loss": "bounded_gap"}, registry=registry_with(losses=[bounded_gap]))
    found, metrics = credit(method, [0.0], [[-2.0]])
    assert (found, metrics["grpo/reverse_kl"], method.needs_reward) == ([math.tanh(-1)], 2, False)


def test_the_checks_find_a_hint_that_is_not_declared():
    def whisper(groups):
        groups.hint([["Think."] * groups.size] * len(groups.rewards))
        return groups.rewards

    with pytest.raises(PluginError, match=r"hints=True"):
        check_plugin("shaper", whisper)
