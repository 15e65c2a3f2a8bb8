"""The pieces of the benchmarks behind docs/effects.md, at a small size."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from benchmarks.effects import bandit, one_logit
from benchmarks.effects.constraints import Constraints
from benchmarks.effects.intervals import interval
from benchmarks.effects.loop import Arm, Run, token_advantages
from benchmarks.effects.policy import Policy
from benchmarks.effects.runs import best_rate
from benchmarks.effects.studies import STUDIES
from benchmarks.effects.task import Task
from benchmarks.effects.walking import Walking
from support.models import random_model

PROMPTS = torch.tensor([[0, 0, 2, 3], [3, 2, 2, 3]])


@pytest.fixture(scope="module")
def model_and_folder(tmp_path_factory):
    model, folder = random_model(vocab_size=4), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    return model, folder


def test_an_interval_is_students():
    assert interval([1, 2, 3]) == pytest.approx((2, 4.3027 / 3**0.5), rel=1e-4)


def test_the_std_speeds_up_hard_prompts_unless_the_step_is_matched():
    runs = one_logit.identity_runs(prompts=100, steps=40)
    grpo, dr_grpo, dapo, matched = (np.mean([run["hardest"][-1] for run in arm]) for arm in runs.values())
    assert dr_grpo < matched < grpo < dapo


def test_gradient_noise_follows_its_closed_form():
    assert one_logit.measured_noise(0.1, 4, 5000, seed=1) == pytest.approx(one_logit.exact_noise(0.1, 4), rel=0.1)


def test_only_abc_clips_in_all_four_quadrants():
    clipped = {name: bandit.bandit_run(bandit.LOSSES[name], 0.1, steps=3)[1] for name in ("PPO", "ABC")}
    assert [share > 0 for share in clipped["PPO"]] == [True, False, True, False]
    assert all(clipped["ABC"])


def test_the_fast_policy_samples_and_scores_as_transformers_does(model_and_folder):
    model, folder = model_and_folder
    policy, prompt_of_row = Policy(folder), torch.arange(2).repeat(4)
    drawn = policy.sample(PROMPTS, prompt_of_row, torch.ones(8), 6, torch.Generator().manual_seed(0))
    scored = policy.log_probs(PROMPTS, prompt_of_row, drawn.tokens)
    for row, length in enumerate(drawn.mask.sum(1)):
        prompt, response = PROMPTS[row % 2][PROMPTS[row % 2] > 0], drawn.tokens[row, :length]
        logits = model(torch.cat([prompt, response])[None]).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[torch.arange(length), response]
        torch.testing.assert_close(drawn.log_probs[row, :length], expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(scored[row, :length], expected, atol=1e-4, rtol=0)


def test_a_tools_tokens_are_read_but_not_trained_on(model_and_folder):
    def tool(row, tokens):
        return [2, 3] if tokens.count(1) == 1 else []

    policy, rows = Policy(model_and_folder[1]), torch.ones(8, dtype=torch.long)
    drawn = policy.sample(PROMPTS, rows, torch.ones(8), 64, torch.Generator().manual_seed(0), tool)
    torch.testing.assert_close(drawn.log_probs, policy.log_probs(PROMPTS, rows, drawn.tokens) * drawn.mask)
    advantages = token_advantages(torch.tensor([[5, 7]] * 8), drawn.tokens == 1, drawn.mask)
    for tokens, credit in zip(drawn.tokens.tolist(), advantages.tolist(), strict=True):
        first, second = (position + 1 for position, token in enumerate(tokens) if token == 1)
        assert tokens[first : first + 2] == [2, 3]
        assert credit == [5] * first + [0, 0] + [7] * (second - first - 2) + [0] * (64 - second)


def with_words(task, text):
    """With this vocabulary, so that it needs no warm start."""
    task.ids = {word: number for number, word in enumerate(dict.fromkeys(f"<pad> <end> {text}".split()))}
    return task


def test_a_walk_has_a_state_and_a_reward_for_each_turn():
    question, left, right = "Take the cart to 4 from 3", '"way":"left"', '"way":"right"'
    moves = [(left, 2), (right, 3), (right, 4)]
    episode = "".join(f"{call} <end> <tool> {room} <assistant> " for call, room in moves) + "done <end> <pad>"
    task = with_words(Walking(), f"<user> {question} {episode}")
    tokens, tool = task.encode(episode), task.tool(task.problems([[question]], ["4"]), [0])
    assert [tool(0, tokens[:end]) for end in (2, 7, 12, 17)] == [tokens[2:5], tokens[7:10], tokens[12:15], []]
    score = task.score(question, "4", tokens)
    assert score["turn_reward"] == pytest.approx([-0.1, 0.1, 0.1, 1])
    assert score["turn_state"] == ["None", "2", "3", "4"]


def test_a_quoted_response_can_have_the_right_ending():
    response = '" cat , thanks " <end> <pad>'
    ids = ["startend:quotation", "startend:end_checker", "punctuation:no_comma"]
    truth = json.dumps({"instruction_id_list": ids, "kwargs": [{}, {"end_phrase": "thanks"}, {}]})
    task = with_words(Constraints(), response)
    assert task.score("Describe the cat .", truth, task.encode(response))["score"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("peak", [0.125, 2, 32])
def test_the_grid_of_rates_widens_until_it_holds_the_peak(peak):
    assert best_rate(lambda rate: -abs(rate - peak), (1, 2, 4)) == peak


def test_the_grid_stops_widening_where_all_rates_tie():
    assert best_rate(lambda rate: 0, (1, 2, 4)) == 1


def ends_at_once(data_source, response, truth, extra_info):
    right = float(not response)
    return {"score": right, "acc": right, "n_constraints": 1, "turn_reward": [right], "turn_state": ["start"]}


@pytest.fixture(scope="module")
def task(model_and_folder):
    task = with_words(Task("ending", 4, ends_at_once), "<user> <assistant>")
    task.folder, task.training = model_and_folder[1], task.problems([[""] * 4] * 32, [""] * 32)
    return task


@pytest.fixture(scope="module")
def teacher(task):
    run = Run(task, Arm("grpo", 4, 8, 5), 1e-2, 1, teacher=None)
    run.train()
    return run.policy


@pytest.mark.parametrize(
    "arm",
    [[*study.arms.values()][-1] for study in STUDIES.values()] + [Arm("opd", 4, 8, 3), Arm("gigpo", 4, 8, 3)],
    ids=[*STUDIES, "opd", "gigpo"],
)
def test_the_plain_loop_learns(arm, task, teacher):
    """Under each study's last arm, from a teacher alone, and from turns."""
    run = Run(task, replace(arm, prompts=16, steps=2, problems=None), 1e-3, 1, lambda: teacher)
    before = task.results(run.policy, task.training)["pass@1"]
    run.train()
    assert task.results(run.policy, task.training)["pass@1"] > before
