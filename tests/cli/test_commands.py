"""`list`, `check`, and everything that `train` does before it starts verl."""

import errno
import json
import os
import signal
import subprocess
import sys

import pyarrow.parquet
import pytest
from support.models import random_model, save_setup
from support.plugins import estimator_source, install
from support.runs import CLI, environment

from grpo_plugins.cli import main
from grpo_plugins.cli.check import checked_launch, describe
from grpo_plugins.cli.process import failure_cause
from grpo_plugins.hosts.verl.launch import prepare_launch


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("setup")
    flags = save_setup(folder, random_model())
    row = {"prompt": [{"role": "user", "content": "x"}], "data_source": "openai/gsm8k"}
    rows = pyarrow.Table.from_pylist([row | {"reward_model": {"ground_truth": "1"}}] * 64)
    pyarrow.parquet.write_table(rows, folder / "data.parquet")
    return ["+machine=cpu", "data.train_batch_size=8", *flags]


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    def call(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["grpo-plugins", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


def test_help_does_not_import_torch():
    done = subprocess.run([sys.executable, "-X", "importtime", *CLI[1:], "--help"], capture_output=True, text=True)
    assert "train" in done.stdout
    assert " torch\n" not in done.stderr


def test_list_shows_owners_options_and_broken_plugins(tmp_path):
    install(tmp_path, "their-package", estimator_source("mean_scaled"))
    install(tmp_path, "broken-package", "import no_such_module")
    listed = json.loads(subprocess.check_output([*CLI, "list", "--json"], env=environment(tmp_path)))
    theirs = next(plugin for plugin in listed["plugins"] if plugin["name"] == "mean_scaled")
    assert (theirs["owner"], theirs["options"]) == ("their-package", {"eps": 1e-6})
    assert theirs["formula"] == "A = (r - mean) / (mean + eps)."
    assert {"abc_grpo", "papers/dapo"} <= {recipe["name"] for recipe in listed["recipes"]}
    assert "broken-package" in listed["broken"][0]


def test_list_as_text(cli):
    status, out, _ = cli("list")
    assert status == 0
    assert "  abc  [grpo-plugins]\n" in out
    assert "eps3=0.2" in out


def test_check_describes_the_run_and_why_a_saving_is_off(cli, setup, tmp_path):
    status, out, _ = cli("check", "abc_grpo", *setup, "grpo.kl=k3", "grpo.options.abc.eps3=0.1")
    assert status == 0
    assert "eps3=0.1" in out
    assert "8 prompts x 8 responses, 4 optimiser step(s)" in out
    assert "64 per step" in out
    assert "64 rows; no prompt found over 512 tokens" in out
    assert "0 for a made-up response" in out
    assert "skip rows with zero advantage: off (k3 is a KL term)" in out
    assert list(tmp_path.iterdir()) == []


def test_a_cluster_is_checked_on_a_login_node_but_not_started_there(cli, setup, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ADDRESS", "head.invalid:6379")
    flags = [*setup[1:], "trainer.nnodes=16", "actor_rollout_ref.model.lora_rank=8"]
    status, out, _ = cli("check", "grpo", *flags)
    assert status == 0
    assert "16 node(s) x 8 GPU(s), fsdp2, vllm" in out
    assert "64 responses over 128 data-parallel rank(s), so 64 ranks would have no row" in out
    assert "needs data" in cli("check", "grpo", "+machine=fsdp")[2]

    monkeypatch.setenv("RAY_ADDRESS", "local")  # unset, it would join a cluster that runs on this machine
    status, _, err = cli("train", "grpo", *flags, "+machine=fsdp")
    assert status == 2
    assert "no Ray cluster is named" in err
    assert list(tmp_path.iterdir()) == []


def test_a_recipe_file_may_name_its_machine_and_keeps_its_checkpoints_in_the_runs_folder(setup, tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [grpo, /machine: megatron]\ntrainer: {project_name: mine}")
    config = prepare_launch(str(tmp_path / "mine.yaml"), setup[1:], tmp_path).config
    assert config.actor_rollout_ref.actor.strategy == "megatron"
    assert config.trainer.default_local_dir == str(tmp_path / "checkpoints")


def test_a_failed_reward_call_fails_check_and_only_warns_train(cli, setup, tmp_path):
    flags = [*setup, "reward.custom_reward_function={path:pkg://support.probes,name:broken}"]
    status, _, err = cli("check", "grpo", *flags)
    assert status == 2
    assert "raised KeyError: 'solution'" in err
    assert "WARNING" in describe(checked_launch("grpo", flags, tmp_path))


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("abc_gpro", "Did you mean abc_grpo"),
        ("mine.yaml", "no recipe file mine.yaml"),
        ("grpo +task=toy_mth", "Did you mean toy_math"),
        ("grpo grpo.estimator=zscor", "Did you mean zscore"),
        ("abc_grpo grpo.options.abc.esp3=0.1", "no setting grpo.options.abc.esp3. Did you mean eps3"),
        ("grpo trainer.total_epoch=1", "Did you mean total_epochs"),
        ("abc_grpo grpo.options.abc.eps3=-1", "greater than or equal to 0"),
        ("abc_grpo actor_rollout_ref.actor.clip_ratio_high=0.3", "grpo.options.abc.eps1"),
        ("grpo seed=-1", "whole number from 0"),
        ("grpo seed=2 data.seed=3", "would replace your data.seed=3"),
        ("grpo not-an-override", "not-an-override"),
        ("grpo actor_rollout_ref.actor.use_dynamic_bsz=false", "verl rejects the settings"),
        ("grpo grpo.kl=k3 +actor_rollout_ref.ref.fsdp_config.ofload=true", "ofload"),
        ("grpo actor_rollout_ref.model.path=/no/such/model", "Cannot load actor_rollout_ref.model.path"),
        ("grpo data.train_batch_size=${actor_rollout_ref.actor.ppo_mini_batch_size}", "go in a circle"),
        pytest.param("grpo seed=" + "${" * 99 + "x" + "}" * 99, "levels deep", id="nested references"),
        ("grpo data.val_files=missing.parquet", "no file missing.parquet"),
    ],
)
def test_a_user_error_is_short_and_exits_2(cli, setup, tmp_path, command, arguments, message):
    recipe, *flags = arguments.split()
    status, _, err = cli(command, recipe, *setup, *flags)
    assert status == 2
    assert message in err
    assert len(err.splitlines()) <= 4
    assert list(tmp_path.iterdir()) == []


def test_a_sweep_checks_every_arm_before_it_starts_any(cli, setup, tmp_path):
    arms = ["grpo.estimator=zscore,zscor", "trainer.rollout_data_dir=null,dump"]
    status, _, err = cli("sweep", "grpo", *setup, *arms, "--seeds", "3", "--out", "out")
    assert status == 2
    assert "3 problems" in err
    assert "grpo_estimator-zscor_rollout_data_dir-null: grpo.estimator" in err
    assert "Every run would write to trainer.rollout_data_dir=dump" in err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "header", ["", "defaults: [dapo]\n", "# @package _global_\ndefaults: [{/recipe: dapo}, _self_]\n"]
)
def test_a_recipe_file_has_the_last_word(tmp_path, setup, header):
    recipe = tmp_path / "grpo.yaml"
    recipe.write_text(header + "grpo: {estimator: dr_grpo}\ntrainer: {save_freq: 7}\n")
    launch = prepare_launch(str(recipe), setup, tmp_path / "out")
    assert (launch.method.config.estimator, launch.config.trainer.save_freq) == ("dr_grpo", 7)
    assert bool(launch.method.config.dynamic_sampling) == bool(header)


def test_a_key_in_a_recipe_file_counts_even_at_verls_default(cli, setup, tmp_path):
    (tmp_path / "mine.yaml").write_text("grpo: {kl: k3}\nactor_rollout_ref: {actor: {kl_loss_coef: 0.001}}")
    status, _, err = cli("check", "mine.yaml", *setup)
    assert status == 2
    assert "grpo.options.k3" in err


def test_asking_for_steps_lifts_the_tasks_one_epoch(tmp_path, setup):
    def epochs(*flags):
        return prepare_launch("grpo", [*setup, "+task=math", *flags], tmp_path).config.trainer.total_epochs

    assert (epochs(), epochs("trainer.total_training_steps=500")) == (1, 500)


def test_a_folders_name_stays_text(tmp_path, setup):
    (tmp_path / "mine.yaml").write_text("grpo: {}")
    out = tmp_path / "it's a run, #1 (é) ${x}"
    config = prepare_launch("grpo", setup, out).config
    assert (config.run_dir, config.trainer.default_local_dir) == (str(out), str(out / "checkpoints"))
    assert prepare_launch(str(tmp_path / "mine.yaml"), setup, tmp_path / "a run, é").config.grpo.loss == "ppo"


def test_a_paper_takes_another_task(tmp_path, setup):
    config = prepare_launch("papers/grpo", [*setup, "+task=toy_math"], tmp_path).config
    assert (config.reward.custom_reward_function.name, config.actor_rollout_ref.rollout.n) == ("score", 64)


def test_the_cause_of_a_crash_is_the_last_exception(tmp_path):
    log = tmp_path / "log"
    log.write_text("ValueError: an earlier run\nRayTaskError(X): ray::run\n  File x\nRuntimeError: no memory\n\nbye\n")
    assert failure_cause(log, 27, 1) == ("RuntimeError: no memory", False)
    assert "out of memory" in failure_cause(log, 0, -signal.SIGKILL)[0]


def test_a_full_disk_is_the_cause_whatever_the_log_could_still_hold(tmp_path, monkeypatch):
    (log := tmp_path / "log").write_text('Traceback (most recent call last):\n  File "torch/seriali')

    def refuse(_file):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "fsync", refuse)
    cause, is_ours = failure_cause(log, 0, 1)
    assert f"Cannot write to {tmp_path}: Disk quota exceeded" in cause
    assert is_ours


def test_output_to_a_full_disk_is_a_message():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*CLI, "--help"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.stderr.startswith("error: Cannot write the output: No space left on device.")
