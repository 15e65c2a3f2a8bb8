"""What is not alike is neither averaged nor compared."""

import pytest
from support.evaluations import write_evaluation

SAMPLING = {"temperature": 1.0, "top_p": 1, "top_k": -1, "max_tokens": 1024}
USUAL = {"sampling": SAMPLING, "made_from": {"reward.custom_reward_function.path": ["a"], "thinking": None}}


def evaluate_both_arms(change, which):
    for arm in ("grpo", "dapo"):
        for seed in (1, 2, 3):
            record = USUAL | {"scores": {"content": "x"}} | (change if f"{arm}{seed}".startswith(which) else {})
            write_evaluation(
                f"evals/{arm}{seed}", f"sweep/{arm}/seed-{seed}", seed**2 / len(arm + "x" * seed) / 9, **record
            )


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"sampling": SAMPLING | {"temperature": 0.6}}, "temperature"),
        ({"sampling": SAMPLING | {"max_tokens": 3072}}, "max_tokens"),
        ({"scores": {"content": "x", "problems": 29}}, "problems"),
        ({"scores": {"content": "y"}}, "content"),
        ({"made_from": USUAL["made_from"] | {"reward.custom_reward_function.path": ["b"]}}, "reward.path"),
        ({"made_from": USUAL["made_from"] | {"thinking": {"enable_thinking": False}}}, "thinking"),
    ],
)
def test_unlike_evaluations_get_columns_of_their_own(sweep, table, command, change, key):
    evaluate_both_arms(change, "dapo")
    row = table("evals", "--baseline", "grpo")["dapo"]
    differences = [value for title, value in row.items() if title.startswith("pass@1") and title.endswith("difference")]
    assert differences == ["", ""]
    assert f"aime differ in {key}, so they are shown apart" in command("evals", "--table", "latex")[2]


def test_an_unlike_seed_is_not_averaged_with_the_others(sweep, table):
    evaluate_both_arms({"sampling": SAMPLING | {"top_p": 0.9}}, "dapo3")
    row = table("evals")["dapo"]
    assert float(row["pass@1 (eval aime [top_p=0.9])"]) == pytest.approx(1 / 7)
    assert float(row["pass@1 (eval aime [top_p=1])"]) == pytest.approx((1 / 45 + 4 / 54) / 2)


def test_the_number_of_samples_and_what_greedy_decoding_ignores_may_differ(sweep, table):
    for seed, top_p in enumerate((1, 0.9), start=1):
        sampling = SAMPLING | {"temperature": 0, "top_p": top_p}
        write_evaluation(f"evals/{seed}", f"sweep/grpo/seed-{seed}", 0.2 * seed, sampling=sampling, n=seed)
    assert table("evals")["grpo"]["pass@1 (eval aime)"] == "0.3"


@pytest.mark.parametrize(
    "key", ["actor_rollout_ref.rollout.val_kwargs.temperature", "reward.custom_reward_function.name"]
)
def test_arms_that_were_validated_in_other_ways_have_no_difference(write_run, table, key):
    for value in (0, 1):
        write_run(f"runs/{value}", [{"val-core/sums/acc/mean@1": 0.5}], config={key: value}, recipe=f"r{value}")
    row = table("runs", "--baseline", "r0")["r1"]
    assert [value for title, value in row.items() if title.endswith("difference")] == ["", ""]


def test_runs_are_pooled_by_their_datas_content_and_not_by_its_path(write_run, table):
    for name, path, content in [("a", "train", "1"), ("b", "moved", "1"), ("c", "train", "2")]:
        record = {"made_from": {"data.train_files": [f"sha256:{content}"]}}
        write_run(f"runs/{name}", config={"data.train_files": path}, record=record, recipe="grpo")
    rows = table("runs")
    assert [row["Seeds"] for row in rows.values()] == ["2", "1"]
    assert all(label.startswith("grpo, data.train_files=train #") for label in rows)


def test_a_run_that_changed_on_resuming_is_an_arm_of_its_own(write_run, table):
    write_run("runs/a", record={"changed_after": {}}, recipe="grpo")
    write_run("runs/b", record={"changed_after": {"5": ["data.train_files"]}}, recipe="grpo")
    assert list(table("runs"))[1] == "grpo, changed_after.5=[data.train_files]"


@pytest.mark.parametrize("measure", [{"measure": "mean_reward"}, {}])
def test_a_judged_evaluation_is_shown_by_its_mean_reward(command, measure):
    scores = {"mean_reward": 0.725, "intervals": {"mean_reward": [0.6, 0.8]}} | measure
    write_evaluation("judged", None, 0, step=None, source="essays", scores=scores)
    out = command("judged", "--table", "markdown", "--out", "p.html")[1]
    assert "| essays (mean reward) |" in out and "| 0.725 [0.600, 0.800]† |" in out
    with open("p.html") as page:
        assert "pass@" not in page.read()


def test_seeds_that_were_evaluated_at_different_steps_are_not_averaged(sweep, command):
    for seed in (1, 2):
        write_evaluation(f"evals/{seed}", f"sweep/grpo/seed-{seed}", 0.5, step=seed)
    status, out, err = command("evals", "--table", "latex", "--out", "p.html")
    assert (status, "50.0" in out) == (0, False)
    assert "grpo has no result on aime: its seeds were evaluated at different steps" in err
