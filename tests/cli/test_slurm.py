"""recipes/slurm.sh, with stand-ins for Slurm's programs, `ray` and `grpo-plugins`. tests/queues has real ones."""

import os
import subprocess

import psutil
import pytest
from support.settings import configured

from grpo_plugins.core.recipe_files import ROOT
from grpo_plugins.sweep.arms import Arm
from grpo_plugins.sweep.queues import SlurmQueue
from grpo_plugins.sweep.runs import Run

STAND_INS = {
    "scontrol": '[[ $2 == job ]] && echo "TresPerNode=${REQUEST-gres:gpu:4}" || tr , "\\n" <<<"$3"',
    "srun": """
        while [[ $1 == --* ]]; do [[ $1 == --nodelist=* ]] && export NODE=${1#*=}; shift; done
        ROCR_VISIBLE_DEVICES=0,1 exec "$@"
    """,
    "ray": """
        [[ $1 == status ]] && { echo " 0.0/$((4 * $(cat node-* | wc -l))).0 GPU"; exit; }
        [[ $NODE == "$BROKEN" ]] && exit 1
        echo "$$ ${ROCR_VISIBLE_DEVICES-unset} $RAY_AUTH_TOKEN $*" >"node-$NODE"
        exec sleep 60
    """,
    "grpo-plugins": 'printf "%s\\n" "$RAY_ADDRESS" "$(cat node-* | wc -l)" "$RAY_AUTH_TOKEN" "$@" >trained; exit 7',
    "sleep": 'exec /bin/sleep "${1/#1/0.05}"',
}


@pytest.fixture
def submit(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "SLURM_JOB_NODELIST": "a,b,c",
        "SLURM_GPUS_ON_NODE": "8",
        "SLURM_GPUS_PER_NODE": "a100:4",
        "SLURM_JOB_ID": "12",
    }

    def run(*arguments, **variables):
        variables = job | variables | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        command = [ROOT / "slurm.sh", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=30)

    return run


def test_it_trains_once_every_node_has_joined_and_then_ends_ray(submit, tmp_path):
    done = submit("dapo", "data.train_files='my file;$x.parquet'")
    assert done.returncode == 7, done.stderr
    address, joined, token, *arguments = (tmp_path / "trained").read_text().splitlines()
    assert (address, joined, len(token)) == ("a:6379", "3", 64)
    assert arguments == [
        *("train", "dapo", "--out", "runs/slurm-12", "trainer.nnodes=${grpo_nodes_left:3,4}"),
        "trainer.n_gpus_per_node=4",
        "data.train_files='my file;$x.parquet'",
    ]
    assert token not in done.stdout + done.stderr
    for node in "abc":
        pid, rocr, its_token, *flags = (tmp_path / f"node-{node}").read_text().split()
        assert (rocr, its_token) == ("unset", token)
        assert ("--head" if node == "a" else "--address=a:6379") in flags
        assert not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("broken", "seconds", "gpus"), [("a", "300", 4), ("c", "2", 12)])
def test_a_node_that_does_not_join_stops_the_job(submit, tmp_path, broken, seconds, gpus):
    done = submit("dapo", BROKEN=broken, RAY_START_SECONDS=seconds)
    assert done.returncode == 1
    assert f"did not come up with {gpus} GPUs" in done.stderr
    assert not (tmp_path / "trained").exists()


def test_an_arrays_index_replaces_its_mark(submit, tmp_path):
    submit("dapo", "--seed", "%a", "--out", "50%all/seed-%a", SLURM_ARRAY_TASK_ID="3")
    assert (tmp_path / "trained").read_text().splitlines()[-4:] == ["--seed", "3", "--out", "50%all/seed-3"]


@pytest.mark.parametrize(("request_", "status"), [("gres:gpu:8,gres:gpu:4", 1), ("gres/gpu:big_gpu:4,gres/ssd:1", 7)])
def test_two_requests_for_gpus_are_refused(submit, request_, status):
    assert submit("dapo", REQUEST=request_).returncode == status


@pytest.mark.parametrize(
    ("flags", "nodes"),
    [
        ("", 2),
        ("grpo.trainer=separate_async", 3),
        ("reward.reward_model.enable_resource_pool=true reward.reward_model.nnodes=3", 5),
    ],
)
def test_a_sweep_books_the_nodes_of_every_pool(monkeypatch, tmp_path, flags, nodes):
    (tmp_path / "sbatch").write_text(f'#!/usr/bin/env bash\nprintf "%s\\n" "$@" >{tmp_path}/asked; echo 7')
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    overrides = ["+machine=fsdp", "trainer.nnodes=2", *flags.split()]
    config = configured(" ".join(["+recipe=grpo", *overrides]))
    SlurmQueue("").submit([Run(Arm("grpo", "grpo", tuple(overrides)), 1, tmp_path)], {"grpo": config}, busy=False)
    asked = (tmp_path / "asked").read_text().splitlines()
    assert {f"--nodes={nodes}", "--gpus-per-node=8"} <= set(asked)
    assert [word for word in asked if word.startswith("trainer.nnodes")][-1] == "trainer.nnodes=2"
