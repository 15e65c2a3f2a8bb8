"""The gradient of every optimiser step, from verl's real FSDP workers on one and two ranks, in float32."""

import math
import subprocess
import sys

import pytest
import torch
from support import host_case, teacher_cases
from support.gradient_cases import AGAINST_STOCK, BASELINES, FIELD_RECIPES, SAME_METHOD, SKIPPING, TURNS, make_rows
from support.models import larger_model, random_model
from support.runs import environment

pytestmark = pytest.mark.slow
EDGES = ["one_live_group", "one_live_row"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    found = {}
    for ranks in (1, 2):
        folder = tmp_path_factory.mktemp(f"ranks{ranks}")
        command = [sys.executable, "-m", "support.gradient_cases", str(ranks), str(folder)]
        done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr[-5000:]
        found[ranks] = torch.load(folder / "results.pt")
    found[1] |= {name: result for name, result in found[2].items() if name.endswith(BASELINES)}
    return found


def assert_same_steps(ours, theirs, scheduler_steps=1):
    assert ours["gradients"].shape == theirs["gradients"].shape
    assert theirs["gradients"].any()
    assert ((ours["gradients"] - theirs["gradients"]).norm(dim=1) <= 1e-5 * theirs["gradients"].norm(dim=1)).all()
    # Clipping the gradient would hide a wrong scale.
    assert ours["metrics"]["actor/grad_norm"] == pytest.approx(theirs["metrics"]["actor/grad_norm"], rel=1e-5)
    torch.testing.assert_close(ours["weights"], theirs["weights"], atol=1e-6, rtol=0)
    assert ours["scheduler_steps"] == theirs["scheduler_steps"] == scheduler_steps


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", [*SKIPPING, *EDGES])
def test_skipping_changes_no_gradient(results, ranks, case):
    on, off = (results[ranks][f"{case}/{side}"] for side in ("on", "off"))
    assert_same_steps(on, off)
    assert on["metrics"]["grpo/tokens_saved_share"] > off["metrics"]["grpo/tokens_saved_share"]
    assert on["metrics"]["actor/entropy"] > 0
    for name in ("reward", "tied_share", "clip_q1", "clip_q3"):
        assert on["metrics"][f"grpo/{name}"] == pytest.approx(off["metrics"][f"grpo/{name}"], abs=1e-6)


@pytest.mark.parametrize("case", [*SKIPPING, *EDGES])
def test_one_and_two_ranks_agree(results, case):
    assert_same_steps(results[1][f"{case}/on"], results[2][f"{case}/on"])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", TURNS)
def test_both_layouts_of_an_episode_give_one_gradient(results, ranks, case):
    assert_same_steps(*(results[ranks][f"turns/{case}/{layout}"] for layout in ("split", "whole")))


def test_skipping_dead_turns_changes_no_gradient(results):
    on, off = (results[2][f"turns/turn_return/{side}"] for side in ("split", "off"))
    assert_same_steps(on, off)
    assert on["rows"] < off["rows"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_empty_mini_batch_still_takes_its_step(results, ranks):
    some = results[ranks]["token-mean/static/four_updates/on"]["gradients"]
    assert some.any(dim=1).tolist() == [True, False, True, True]
    none = results[ranks]["all_tied/on"]
    assert none["gradients"].any(dim=1).tolist() == [False] * 4
    assert none["metrics"]["grpo/tokens_saved_share"] == 1
    assert none["metrics"]["actor/loss"] == 0
    assert results[ranks]["all_muted_with_kl"]["gradients"].any(dim=1).tolist() == [False]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "case", [f"{name}/{epochs}" for name in AGAINST_STOCK for epochs in (1, 2)] + ["drop_ins/2", "episodes/2"]
)
def test_configured_like_verl_we_give_verls_gradient(results, ranks, case):
    ours, stock = (results[ranks][f"{case}/{side}"] for side in ("ours", "stock"))
    assert_same_steps(ours, stock)
    if "bypass" not in case:  # REINFORCE has no clip
        assert (stock["metrics"]["actor/pg_clipfrac"] > 0) == case.endswith("2")


@pytest.mark.parametrize(("trainer", "batches"), [("colocate_async", 1), ("separate_async", 2)])
def test_an_asynchronous_trainer_gives_verls_gradient(results, trainer, batches):
    ours, stock = (results[2][f"{trainer}/{side}"] for side in ("ours", "stock"))
    assert_same_steps(ours, stock, scheduler_steps=batches)
    assert ours["metrics"]["grpo/tokens_saved_share"] > 0
    # On a CPU the weights lie where offloaded ones do. A snapshot that aliased them would follow each update.
    assert (stock["metrics"]["actor/ppo_kl"] != 0) == (ours["metrics"]["actor/ppo_kl"] != 0) == (batches == 2)


@pytest.mark.parametrize("recipe", host_case.RECIPES)
def test_the_shared_case_gives_the_methods_gradient(results, recipe):
    for ranks in (1, 2):
        host_case.assert_same(results[ranks][f"shared/{recipe}"], host_case.expected(recipe))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("method", SAME_METHOD)
def test_a_method_that_verl_has_too_gives_its_gradient(results, ranks, method):
    assert_same_steps(results[ranks][f"same/{method}/ours"], results[ranks][f"same/{method}/stock"])


@pytest.mark.parametrize("recipe", FIELD_RECIPES)
def test_a_recipes_gradient_depends_on_neither_skipping_nor_micro_batches_nor_ranks(results, recipe):
    on, off = (results[1][f"recipe/{recipe}/{side}"] for side in ("on", "off"))
    assert_same_steps(on, off)
    assert_same_steps(results[2][f"recipe/{recipe}/on"], off)
    assert all(math.isfinite(value) for name, value in on["metrics"].items() if name.startswith(("grpo/", "actor/")))
    # Half of the 32 rows are tied, and have a gradient only under RL-ZVP and under a KL term.
    assert (on["rows"] > 16) == (recipe in ("rl_zvp", "deepseek_v32"))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("recipe", ["opd", "grpo_opd"])
def test_distillation_gives_the_gradient_of_verls_own(results, ranks, recipe):
    ours, stock = (results[ranks][f"{recipe}/{side}"] for side in ("ours", "stock"))
    assert_same_steps(ours, stock)
    teacher_cases.assert_scored_as_plain(ours, larger_model(), make_rows())
    assert (ours["rows"], ours["savings"]) == (32, (True, True))
    assert ours["metrics"]["grpo/reverse_kl"] != 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_teacher_beside_a_reference_model_scores_at_the_students_temperature(results, ranks):
    on, off = (results[ranks][f"teacher_and_kl/{side}"] for side in ("on", "off"))
    assert_same_steps(on, off)
    assert on["metrics"]["grpo/kl"] > 0
    for result in (on, off):
        teacher_cases.assert_scored_as_plain(result, larger_model(), make_rows(), temperature=0.5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_student_teaches_itself_with_the_answer_in_its_prompt(results, ranks):
    on, off = (results[ranks][f"rlsd/{side}"] for side in ("on", "off"))
    assert_same_steps(on, off)
    assert (len(on["teacher"]), len(off["teacher"]), off["metrics"]["grpo/hinted_share"]) == (14, 32, 7 / 8)
    student, rows = random_model(), teacher_cases.in_words(make_rows())
    for weight in student.parameters():
        weight.data *= 1.1  # as the workers' are
    for result in (on, off):
        teacher_cases.assert_scored_as_plain(result, student, map(teacher_cases.with_answer_shown, rows))
