"""The default table, and --columns."""

from pathlib import Path

import pytest
from support.evaluations import write_evaluation

SAMPLED, GREEDY = {"temperature": 0.6}, {"temperature": 0}


@pytest.fixture
def evals(sweep):
    """dapo leads on aime and grpo on math. The base model has 10% and 30%, each to within 3 and 4 points."""
    for source, start, reach in (("aime", 0.1, 0.03), ("math", 0.3, 0.04)):
        scores = {"intervals": {"pass@1": [start - reach, start + reach]}}
        write_evaluation(f"evals/{source}", None, start, None, source, scores, sampling=SAMPLED)
        for arm in ("grpo", "dapo"):
            lead = 0.1 * ((arm, source) == ("dapo", "aime")) + 0.04 * ((arm, source) == ("grpo", "math"))
            for seed in (1, 2, 3):
                run, rate = f"sweep/{arm}/seed-{seed}", start + lead + 0.01 * seed
                write_evaluation(f"evals/{source}-{arm}-{seed}", run, rate, source=source, sampling=SAMPLED)
    return "evals"


def test_the_default_table(evals, command):
    # Three seeds one point apart give 4.303 / sqrt(3) = 2.5 points. The base's average has sqrt(3^2 + 4^2) / 2.
    assert command(evals, "--table", "markdown")[1].splitlines() == [
        "| Arm | aime (avg@2, T=0.6) | math (avg@2, T=0.6) | Average |",
        "| :-- | --: | --: | --: |",
        "| base model | 10.0 [7.0, 13.0]† | 30.0 [26.0, 34.0]† | 20.0 [17.5, 22.5]† |",
        "| dapo | **22.0** [19.5, 24.5] | 32.0 [29.5, 34.5] | **27.0** [24.5, 29.5] |",
        "| grpo | 12.0 [9.5, 14.5] | **36.0** [33.5, 38.5] | 24.0 [21.5, 26.5] |",
        "",
        "Accuracy in percent. Seeds: 3. Step: 2. 95% intervals: over seeds; † over problems.",
    ]
    command(evals, "--out", "page.html")
    assert "<td><b>22.0</b><small>[19.5, 24.5]</small></td>" in Path("page.html").read_text()
    assert "\ndapo & \\textbf{22.0} & 32.0 & \\textbf{27.0} \\\\" in command(evals, "--table", "latex")[1]


@pytest.mark.parametrize(
    ("names", "head"),
    [
        ("MATH, aime,average", "math (avg@2, T=0.6) | aime (avg@2, T=0.6) | Average"),
        ("pass@2", "aime (pass@2, T=0.6) | math (pass@2, T=0.6)"),
        ("aime/length,reward", "aime (Length, T=0.6) | Reward"),
    ],
)
def test_columns_chooses_others(evals, command, names, head):
    assert command(evals, "--table", "markdown", "--columns", names)[1].splitlines()[0] == f"| Arm | {head} |"


def test_greedy_and_sampled_results_are_labelled_and_never_share_an_average(evals, command):
    write_evaluation("evals/greedy", None, 0.5, None, n=1, sampling=GREEDY)
    head = command(evals, "--table", "markdown")[1].splitlines()[0]
    columns = "aime (avg@2, T=0.6) | aime (greedy) | math (avg@2, T=0.6) | Average \\[temperature=0.6\\]"
    assert head == f"| Arm | {columns} |"


def test_without_evaluations_validation_gives_the_benchmarks_and_the_base_model(write_run, command):
    config = {"actor_rollout_ref.model.path": "Qwen/Qwen3", "actor_rollout_ref.rollout.val_kwargs.temperature": 0}
    for recipe, steps in (("grpo", 1), ("dapo", 2)):
        log = [(step, {"val-core/sums/acc/mean@1": 0.25 + step / 4}) for step in range(steps + 1)]
        write_run(f"runs/{recipe}", log, config=config | {"n": steps}, recipe=recipe)
    lines = command("runs", "--table", "markdown")[1].splitlines()
    assert [lines[0], *lines[2:5]] == [
        "| Arm | Step | sums (greedy) |",
        "| base model |  | 25.0 |",
        "| dapo | 2 | **75.0** |",
        "| grpo | 1 | 50.0 |",
    ]


def test_many_benchmarks_share_one_label(command):
    for source in "abcd":
        write_evaluation(f"evals/{source}", None, 0.5, None, source, n=1, sampling=GREEDY)
    lines = command("evals", "--table", "markdown")[1].splitlines()
    assert lines[0] == "| Arm | a | b | c | d | Average |"
    assert lines[-1].startswith("All greedy.")
