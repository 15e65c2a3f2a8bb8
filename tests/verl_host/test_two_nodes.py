"""One `adaptive_grpo` run on two Ray nodes: one rank fails, and the resumed run is given bad rewards."""

import json
import re
import secrets
import shlex
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.plugins import estimator_source, install
from support.runs import VERL, environment, run, train

from grpo_plugins.hosts.verl.local.network import ENVIRONMENT

pytestmark = pytest.mark.slow
REWARD = "reward.custom_reward_function"
REPEATABLE = ["reward", "group_size_min", "group_size_max", "rollouts_total", "sampled_entropy"]
PICKY = """
from grpo_plugins import ConfigError, declare, hookimpl

def check(options):
    if "/second/" in __file__:
        raise ConfigError("It lacks a tool.")

@declare(check=check)
def picky(response, reference):
    return 0

@hookimpl
def grpo_rewards():
    return [picky]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    for name in ("first", "second"):
        (folder / name).mkdir()
        install(folder / name, "edited-package", estimator_source("edited") + f"# as on the {name} node\n")
        install(folder / name, "picky-package", PICKY)
    shaper = estimator_source("lonely", "grpo_shapers")
    install(folder / "first", "lonely-package", shaper)
    command = [sys.executable, "-m", "support.cluster", folder / "first", folder / "second"]
    (folder / "token").write_text(secrets.token_hex(32))
    shared = ENVIRONMENT | {"RAY_AUTH_TOKEN_PATH": str(folder / "token")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(CUDA_VISIBLE_DEVICES="0", **shared), **pipes) as nodes:
        address, *ids = nodes.stdout.readline().split()
        yield SimpleNamespace(env=environment(folder / "first", RAY_ADDRESS=address, **shared), ids=ids)


def test_a_node_with_a_missing_or_different_plugin_is_named_before_any_model_loads(cluster, tmp_path):
    flags = ["+machine=cpu", "+task=toy_math", "+recipe=grpo", "grpo.estimator=edited", "grpo.shapers=[lonely]"]
    flags += [f"{REWARD}.path=pkg://grpo_plugins.rewards.scores", f"{REWARD}.name=picky"]
    stopped = run([*VERL, *flags, "trainer.nnodes=2"], tmp_path, cluster.env)
    assert stopped.status == 2
    node = rf"the node \S+ \(127.0.0.1, id {cluster.ids[1]}\)"
    assert re.search(rf"3 problems:\n- edited-package is 1.0 \(code \w+\) on {node}, but 1.0 \(code", stopped.stderr)
    assert re.search(rf"- lonely-package is missing on {node}", stopped.stderr)
    assert re.search(rf"- The reward cannot run on {node}: It lacks a tool", stopped.stderr)
    assert "ray init kwargs" not in stopped.stdout


@pytest.fixture(scope="module")
def attempts(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    checkpoints, faults = folder / "out/checkpoints", folder / "faults"
    flags = ["trainer.nnodes=2", "trainer.val_before_train=false", "trainer.test_freq=-1"]
    # Two steps make an epoch, so step 2 ends one and step 3 is within the next.
    flags += ["data.train_max_samples=16", "data.train_batch_size=8", "trainer.max_actor_ckpt_to_keep=1"]
    flags += ["actor_rollout_ref.rollout.agent.num_workers=2"]
    flags += [
        f"{REWARD}.path=pkg://support.faults",
        f"{REWARD}.name=faulty",
        f"+{REWARD}.reward_kwargs.folder={folder}",
    ]

    def meeting(name):  # a file, since torch's TCP store listens on every interface
        return f"++ray_kwargs.ray_init.runtime_env.env_vars.DIST_INIT_METHOD={(folder / name).as_uri()}"

    failing = ["actor_rollout_ref.model.external_lib=support.failing_rank", "trainer.save_freq=3"]
    first = train(folder, "adaptive_grpo", *flags, *failing, meeting("first"), env=cluster.env)
    first = SimpleNamespace(steps=first.steps(), status=first.status, stdout=first.stdout, stderr=first.stderr)

    (checkpoints / "latest_checkpointed_iteration.txt").write_text("")  # as a kill during its write leaves it
    faults.mkdir()
    for fault in ("4-crash", "5-raise", "5-hang", "5-none", "6-always"):
        (faults / fault).touch()
    printed = shlex.split(re.search(r"^  (.*verl.trainer.main_ppo.*)$", first.stdout, re.MULTILINE)[1])
    return first, run([*printed, "reward_timeout=5", meeting("second")], folder, cluster.env)


def assert_same_step(again, before):
    for name in ["actor/grad_norm", *(f"grpo/{name}" for name in REPEATABLE)]:
        assert again[name] == pytest.approx(before[name], rel=1e-4), name


def test_a_rank_that_fails_alone_ends_the_run_with_its_error_and_no_save_waits_for_the_other(attempts):
    first, _ = attempts
    assert (first.status, len(first.steps)) == (1, 4), first.stderr
    assert "out of memory in the old-policy pass" in first.stderr
    assert "Nothing could be saved after step 3: some of the learner's ranks are stuck" in first.stderr


def test_the_resumed_step_is_the_same_and_a_crashed_reward_worker_costs_no_row(attempts):
    first, second = attempts
    assert [step["training/global_step"] for step in second.steps()] == [1, 2, 3, 4, 5]
    assert second.steps()[:3] == first.steps[:3]
    assert (second.folder / "faults/done-4-crash").exists()
    assert second.steps()[3] != first.steps[3]  # it ran again, so its timings differ
    assert_same_step(second.steps()[3], first.steps[3])


def test_the_budget_is_fixed_and_the_history_is_in_the_checkpoint(attempts):
    steps = attempts[1].steps()
    assert [step["grpo/rollouts_total"] for step in steps] == [64, 128, 192, 256, 320]
    assert min(step["grpo/group_size_min"] for step in steps) < 8 < max(step["grpo/group_size_max"] for step in steps)
    with np.load(attempts[1].folder / "out/checkpoints/global_step_3/grpo_state.npz", allow_pickle=False) as state:
        assert (json.loads(state["record"].item())["format_version"], state["values"].shape) == (1, (16, 2))
        assert state["values"][:, 0].sum() > 0.5 * 128  # more than one epoch's tries, halved


def test_a_reward_that_raises_hangs_or_is_none_costs_its_row(attempts):
    step = attempts[1].steps()[4]
    assert (step["grpo/failed_rows"], step["grpo/unscored_rows"]) == (2, 1)
    assert step["actor/grad_norm"] > 0


def test_when_most_rows_fail_the_run_stops_with_the_cause(attempts):
    assert attempts[1].status == 1
    assert "64 of 64 samples failed. The most common cause: KeyError: 'solution'" in attempts[1].stderr
