import csv
import io
import json
import sys

import pytest
import yaml

from grpo_plugins.cli import main

BASE = {
    "grpo.estimator": "zscore",
    "grpo.loss": "ppo",
    "actor_rollout_ref.actor.optim.lr": 1e-6,
    "actor_rollout_ref.actor.optim.lr_scheduler_type": "constant",
    "actor_rollout_ref.actor.rollout_n": 8,
    "actor_rollout_ref.rollout.n": 8,
    "trainer.total_training_steps": 30,
}


def nested(flat):
    tree = {}
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_log(tmp_path):
    """`steps` is (step, data) pairs, or data for steps 1, 2, ..."""

    def write(name, steps):
        pairs = [step if isinstance(step, tuple) else (number, step) for number, step in enumerate(steps, start=1)]
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"step": step, "data": data}) + "\n" for step, data in pairs))
        return path

    return write


@pytest.fixture
def write_run(write_log):
    """`typed` settings come from the command line, and `config` ones from anywhere else."""

    def write(name, steps=({"grpo/reward": 0.5},), typed=None, config=None, method=None, record=None, **choices):
        folder = write_log(f"{name}/metrics.jsonl", steps).parent
        settings = BASE | {"run_dir": str(folder)} | (typed or {}) | (config or {})
        (folder / "config.yaml").write_text(yaml.dump(nested(settings), sort_keys=False))
        described = {"format_version": 1, "method": method or {"grpo.loss": "ppo"}} | (record or {})
        (folder / "run.json").write_text(json.dumps(described))
        if choices:
            overrides = [f"{key}={value}" for key, value in (typed or {}).items()]
            (folder / "hydra/.hydra").mkdir(parents=True)
            record = nested({"hydra.runtime.choices": choices, "hydra.overrides.task": overrides})
            (folder / "hydra/.hydra/hydra.yaml").write_text(yaml.dump(record))
        return folder

    return write


@pytest.fixture
def command(monkeypatch, capsys):
    """The exit status, standard output and standard error of `report`."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["grpo-plugins", "report", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def report(command):
    """The exit status and all the output, when writing a page."""

    def call(*arguments, out="page.html"):
        status, *streams = command(*arguments, "--out", out)
        return status, "".join(streams)

    return call


@pytest.fixture
def sweep(write_run):
    """Two arms of three seeds. With the same seed, the second is ahead by 0.1, 0.2 and 0.3."""
    for seed in (1, 2, 3):
        for recipe, gain in (("grpo", 0), ("dapo", 0.1)):
            steps = [{"grpo/reward": 0, "mine": 0}, {"grpo/reward": seed * (0.1 + gain), "mine": seed}]
            config = {"n": gain, "actor_rollout_ref.model.path": "base"}
            write_run(f"sweep/{recipe}/seed-{seed}", steps, typed={"seed": seed}, config=config, recipe=recipe)
    return "sweep"


@pytest.fixture
def table(command):
    def call(*arguments):
        status, out, err = command(*arguments, "--table", "csv")
        assert status == 0, err
        return {row["Arm"]: row for row in csv.DictReader(io.StringIO(out))}

    return call
