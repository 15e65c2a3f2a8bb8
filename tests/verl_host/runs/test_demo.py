"""The demo, from a built wheel and outside the checkout. One run serves many assertions."""

import http.server
import json
import re
import shutil
import threading
from collections import defaultdict

import numpy as np
import pytest
import yaml
from support.runs import CLI, environment, installed_wheel, run, train
from transformers import AutoModelForCausalLM

from grpo_plugins.planning.inputs import read_solve_rates
from grpo_plugins.planning.settings import PlanSettings

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def proxy():
    """Any HTTP request for another host lands here instead."""
    requests = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.requestline)
            self.send_error(404)

        do_CONNECT = do_HEAD = do_POST = do_PUT = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}, requests
        server.shutdown()


@pytest.fixture(scope="module")
def installed(tmp_path_factory, proxy):
    folder = tmp_path_factory.mktemp("wheel")
    return environment(installed_wheel(folder), XDG_CACHE_HOME=str(folder / "cache"), **proxy[0])


@pytest.fixture(scope="module")
def demo(tmp_path_factory, installed):
    return train(tmp_path_factory.mktemp("demo"), "abc_grpo", env=installed, watch_memory=True).ok()


def test_it_learns(demo):
    first, *_, last = demo.accuracies()
    constant = float(re.search(r"best constant answer: (\S+)", demo.stdout)[1])
    assert last >= 0.3 + max(first, constant)
    assert f"{first:.3f} -> {last:.3f}" in demo.stdout


def test_all_wrong_mixed_and_all_right_groups_occur(demo):
    early = demo.steps()[:5]
    assert all(any(step[f"grpo/all_{kind}_share"] for step in early) for kind in ("wrong", "right"))
    assert all(step["grpo/tied_share"] < 1 for step in early)


def test_it_is_abc_with_four_updates_on_the_actors_weights(demo):
    steps = demo.steps()
    assert {step["grpo/optimizer_steps"] for step in steps} == {4}
    assert all(step["actor/ppo_kl"] != 0 for step in steps[:10])  # later updates are off-policy
    assert all(0 <= step[f"grpo/clip_q{quadrant}"] < 0.5 for step in steps for quadrant in (1, 2, 3, 4))
    assert max(step["training/rollout_probs_diff_mean"] for step in steps[:10]) < 1e-4


def test_metrics_cover_skipped_rows(demo):
    for step in demo.steps():
        assert step["grpo/tokens_saved_share"] > 0
        assert step["critic/score/mean"] == pytest.approx(step["grpo/reward"])
        assert step["actor/entropy"] > 0


def test_the_output_is_clean(demo):
    assert re.search(r"^step 7/30  reward \S+  tied \S+  entropy \S+  0:\d\d:\d\d left$", demo.stdout, re.MULTILINE)
    assert len(demo.stdout.splitlines()) < 70
    assert demo.stderr == ""


def test_the_run_folder(demo):
    record = json.loads((demo.folder / "out" / "run.json").read_text())
    assert (record["versions"]["verl"], record["method"]["grpo.loss"]) == ("0.10.0", "abc")
    assert "${" not in (demo.folder / "out" / "config.yaml").read_text()
    assert "skip rows with zero advantage: on" in (demo.folder / "out" / "verl.log").read_text()
    assert AutoModelForCausalLM.from_pretrained(re.search(r"  model: (.*)", demo.stdout)[1]).config.hidden_size == 64
    assert {path.name for path in demo.folder.iterdir()} == {"out", "stdout.txt", "stderr.txt"}


def test_each_step_stores_whole_groups_that_show_prints(demo, installed, tmp_path):
    printed = run([*CLI, "show", demo.folder / "out", "--json"], tmp_path, installed).ok().stdout
    groups = defaultdict(list)
    for row in map(json.loads, printed.splitlines()):
        groups[row["step"], row["group"]].append(row)
    assert list(groups) == [(step, group) for step in range(1, 31) for group in range(1, 7)]
    assert {rows[0]["kind"] for rows in groups.values()} == {"mixed", "tied"}
    for rows in groups.values():
        rewards, advantages = (np.array([row[name] for row in rows]) for name in ("reward", "advantage"))
        assert len(rows) == 8 and (rows[0]["kind"] == "tied") == (rewards.std() == 0)
        assert advantages == pytest.approx((rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6), abs=1e-5)
        total = sum(map(int, re.findall(r"\d+", re.sub(r"(?<=\d) (?=\d)", "", rows[0]["prompt"]))))
        assert [row["response"].replace(" ", "") == str(total) for row in rows] == list(rewards)


def test_the_best_checkpoint_is_kept_beside_the_last_and_no_others(demo):
    trained = demo.accuracies()[1:]
    best = 10 * (trained.index(max(trained)) + 1)
    assert f"best checkpoint (step {best}, held-out {max(trained):.3f})" in demo.stdout
    saved = {path.name for path in (demo.folder / "out/checkpoints").glob("global_step_*")}
    assert saved == {f"global_step_{best}", "global_step_30"}


def test_it_stays_on_loopback_and_within_memory_and_leaves_nothing(demo, proxy):
    demo.assert_on_loopback()
    assert proxy[1] == []
    assert 0 < demo.peak_memory < 6 << 30
    assert demo.survivors() == []


def test_rollouts_gradient_mass_and_pass_at_k_are_logged(demo):
    steps = demo.steps()
    assert [step["grpo/rollouts_total"] for step in steps] == [128 * number for number in range(1, 31)]
    assert sum(value for name, value in steps[0].items() if "gradient_mass" in name) == pytest.approx(1)
    assert steps[-1]["grpo/val/toy_math/pass@1"] == pytest.approx(demo.accuracies()[-1])


def test_eval_repeats_the_runs_first_and_last_validation_on_one_engine(demo, installed, tmp_path):
    """Sampling from the top token alone is greedy, as those validations were."""
    copy = shutil.copytree(demo.folder / "out", tmp_path / "runs/a", ignore=shutil.ignore_patterns("*.safetensors"))
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    held_out = yaml.safe_load((copy / "config.yaml").read_text())["data"]["val_files"]
    (tmp_path / "sums.csv").write_text("question,answer\nWhat is 1 2 + 3 ?,15\nWhat is 1 2 + 4 ?,99\n")
    command = [*CLI, "eval", "runs", "--data", held_out, "--data", "sums.csv", "--n", "2", "--out", "out", "--json"]
    done = run([*command, "actor_rollout_ref.rollout.top_k=1", "data.val_batch_size=60"], tmp_path, installed).ok()

    base, results = (json.loads(done.stdout)[name] for name in ("base", "a"))
    assert done.stderr.count("Starting verl") == 1
    assert base["sources"]["toy_math"]["pass@1"] == pytest.approx(demo.accuracies()[0], abs=0.011)
    assert results == json.loads((tmp_path / "out/a/eval.json").read_text())
    assert (results["run"], results["step"], results["n"]) == (str(copy), 30, 2)
    toy, sums = results["sources"]["toy_math"], results["sources"]["sums"]
    assert [toy["pass@1"], toy["pass@2"]] == pytest.approx([demo.accuracies()[-1]] * 2, abs=0.011)
    assert (toy["problems"], toy["mean_length"], toy["truncated_share"], toy["failed_share"]) == (100, 3, 0, 0)
    assert (sums["problems"], sums["avg@2"]) == (2, 0.5)
    rates = read_solve_rates(tmp_path / "out/a/generations.jsonl", PlanSettings()).rates
    assert rates.sum() == pytest.approx(100 * toy["pass@1"] + 1)
    assert {path: path.stat().st_mtime_ns for path in copy.rglob("*")} == before
    assert done.survivors() == []
