"""What each release stored opens whole. make_files.py made each folder here with its release, under verl 0.9.1.

The releases share verl's formats, so each kind of Ray run is made for one of them, and the rest is checked without Ray.
"""

import json
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from support.rig import composed
from support.runs import CLI, run
from support.stored import EVAL, PLACEHOLDER, REPHRASE, RUN, SWEEP, rewording_server
from typer.testing import CliRunner

from grpo_plugins.cli import app
from grpo_plugins.evaluation.settings import EvalSettings
from grpo_plugins.hosts.verl.evaluation.engines import Evaluation
from grpo_plugins.hosts.verl.evaluation.subjects import find_subjects
from grpo_plugins.hosts.verl.launch import prepare_launch
from grpo_plugins.hosts.verl.run.checkpoints import Checkpoints
from grpo_plugins.hosts.verl.run.resuming import resume_problems
from grpo_plugins.hosts.verl.settings import method_of
from grpo_plugins.report import load_run

CHECKPOINTS = Path("run/checkpoints")
each_release = pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])


@pytest.fixture(autouse=True)
def project(release, tmp_path, monkeypatch):
    """A copy of the files, as if they had been made here."""
    shutil.copytree(Path(__file__).with_name(release), tmp_path, dirs_exist_ok=True)
    for file in [*tmp_path.rglob("*.yaml"), *tmp_path.rglob("*.json")]:
        file.write_text(file.read_text().replace(PLACEHOLDER, str(tmp_path)))
    monkeypatch.chdir(tmp_path)


def command(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def history(step):
    with np.load(CHECKPOINTS / f"global_step_{step}/grpo_state.npz") as state:
        return dict(zip(state["keys"].tolist(), state["values"], strict=True))


def optimizer_steps(step, checkpoints=CHECKPOINTS):
    saved = torch.load(checkpoints / f"global_step_{step}/actor/optim_world_size_1_rank_0.pt", weights_only=False)
    return {int(parameter["step"]) for parameter in saved["state"].values()}


@each_release
def test_report_reads_every_logged_number_and_the_settings():
    records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    logged = {(key, r["step"]): value for r in records for key, value in r["data"].items() if value is not None}
    loaded = load_run("run")
    assert {(key, x): y for key, series in loaded.series.items() for x, y in zip(*series, strict=True)} == logged
    assert loaded.rollouts.y.tolist() == [0, 64, 128, 192]
    assert sorted(loaded.pass_at_k["math"]) == [1, 2, 4]
    assert "adaptive_grpo: 1 run" in command("report", "run", "--out", "report.html")
    assert "Held out: math" in Path("report.html").read_text()


@each_release
def test_rephrase_goes_on_from_the_journal_without_asking_twice():
    before = pq.read_table("reworded.parquet").to_pylist()
    with rewording_server("Second") as server:
        command(*REPHRASE, "--endpoint", server.url, "--n", "1", "--force")
        assert (server.asked, pq.read_table("reworded.parquet").to_pylist()) == ([], before)
        command(*REPHRASE, "--endpoint", server.url, "--n", "2", "--force")
    assert len(server.asked) == len(set(server.asked)) == len(before) == 16
    for old, new in zip(before, pq.read_table("reworded.parquet").to_pylist(), strict=True):
        first, second = new.pop("rephrasings")
        assert old == new | {"rephrasings": [first]}
        assert second[-1]["content"] == f"Second, {old['prompt'][-1]['content']}"


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.2.0"])
def test_check_accepts_the_prepared_and_reworded_data(tmp_path):
    data = ["data.train_files=reworded.parquet", "data.val_files=train.val.parquet"]
    words = [word for word in RUN[1:] if not word.startswith("data.train_files")]
    output = run([*CLI, "check", "ta_grpo", *words, *data, "grpo.options.rephrase.n=1"], tmp_path).ok().stdout
    assert "16 rows" in output and "4 rows" in output


@each_release
def test_the_same_command_is_accepted_for_the_run_and_finds_its_state(tmp_path):
    places = [f"run_dir={tmp_path / 'run'}", f"trainer.default_local_dir={tmp_path / CHECKPOINTS}"]
    config = composed("+machine=cpu", f"+recipe={RUN[0]}", *RUN[1:], *places)
    method = method_of(config)
    assert resume_problems(config, method) == []
    checkpoints = Checkpoints(config, method)
    assert (checkpoints.saved_step, checkpoints.state.rollouts, checkpoints.state.batches) == (3, 192, 0)
    assert checkpoints.state.history.read(list(history(3))).tolist() == [row.tolist() for row in history(3).values()]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.2.0"])
def test_training_resumes_with_the_weights_the_optimizer_and_the_history(tmp_path):
    before, log = history(3), Path("run/metrics.jsonl").read_text()
    resumed = run([*CLI, "train", *RUN, "--out", "run", "trainer.total_training_steps=4"], tmp_path)
    assert resumed.status == 0, resumed.stderr + Path("run/verl.log").read_text()[-4000:]

    assert Path("run/metrics.jsonl").read_text().startswith(log)
    assert load_run("run").rollouts.y.tolist() == [0, 64, 128, 192, 256]
    assert (optimizer_steps(3), optimizer_steps(4)) == ({12}, {16})

    # Step 4 visits eight prompts, and finds each under the key that 0.2.0 gave it.
    after = history(4)
    assert after.keys() == before.keys() and len(after) == 16
    # A visit adds its draws to the prompt's tries and halves them, so as many draws as tries change nothing.
    draws = {key: 2 * after[key][0] - before[key][0] for key in after}
    changed = [draws[key] for key in after if after[key][0] != before[key][0]]
    same = [draws[key] for key in after if after[key][0] == before[key][0]]
    assert changed and any(sum(changed) + sum(others) == 64 for others in combinations(same, 8 - len(changed)))

    def weights(folder):
        [file] = Path(folder).glob("*.safetensors")
        return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])

    start = weights("model")
    old, new = (weights(CHECKPOINTS / f"global_step_{step}/actor/huggingface") for step in (3, 4))
    assert 0 < (new - old).norm() < (new - start).norm()


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.3.0"])
def test_a_sweep_is_made_longer_and_its_asynchronous_run_trains_on_the_prompts_that_were_in_flight(tmp_path):
    folder = Path("sweep/grpo/seed-1")
    log = (folder / "metrics.jsonl").read_text()
    resumed = run([*CLI, *SWEEP, "trainer.total_training_steps=5"], tmp_path)
    assert resumed.status == 0, resumed.stderr + (folder / "verl.log").read_text()[-4000:]

    assert (folder / "metrics.jsonl").read_text().startswith(log)
    steps = resumed.steps(folder / "metrics.jsonl")
    assert [step["training/global_step"] for step in steps] == [1, 2, 3, 4, 5]
    assert optimizer_steps(5, folder / "checkpoints") == {sum(step["grpo/optimizer_steps"] for step in steps)}
    assert "Re-issued 8 in-flight prompts for step 4" in (folder / "verl.log").read_text()
    assert max(step["training/off_policy/trajectory_staleness/mean"] for step in steps) < 1.5


@each_release
def test_eval_takes_the_runs_settings_but_nothing_of_its_installation(tmp_path):
    settings = EvalSettings(files=(tmp_path / "questions.csv",), n=4)
    [engine] = Evaluation(find_subjects("run")[0], settings, tmp_path).checked_engines(prepare_launch)
    config = engine.launch.config
    assert (config.data.max_prompt_length, config.data.max_response_length) == (32, 2)
    assert config.actor_rollout_ref.model.path == str(tmp_path / CHECKPOINTS / "global_step_3/actor/huggingface")
    assert config.ray_kwargs.ray_init.runtime_env.py_executable is None


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.3.0"])
def test_the_run_is_evaluated_as_its_release_evaluated_it(tmp_path):
    evaluated = run([*CLI, *EVAL, "--out", "again"], tmp_path)
    assert evaluated.status == 0, evaluated.stderr
    then, now = (json.loads(Path(folder, "eval.json").read_text()) for folder in ("evaluation", "again"))
    for name in ("model", "step", "n", "sampling"):
        assert now[name] == then[name]
    for name in ("problems", "pass@1", "pass@4", "mean_length"):
        assert now["sources"]["questions"][name] == pytest.approx(then["sources"]["questions"][name])


@pytest.mark.parametrize("release", ["0.3.0"])
def test_report_reads_the_evaluation_and_the_sweep():
    assert "| 32.5 [" in command("report", "evaluation", "--table", "markdown", "--out", "evaluation.html")
    assert "trainer=colocate_async: 1 run" in command("report", "sweep", "--out", "sweep.html")
