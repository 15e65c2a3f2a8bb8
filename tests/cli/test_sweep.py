"""`sweep` and `seed`. tests/queues has the sweep under a real Slurm and on a real Ray cluster."""

import fcntl
import json
import shutil

import pytest
from omegaconf import OmegaConf
from support.rig import composed
from support.runs import CLI, run

from grpo_plugins import ConfigError
from grpo_plugins.dotted import flatten
from grpo_plugins.hosts.verl.run.seeds import apply_seed
from grpo_plugins.provenance import made_from
from grpo_plugins.sweep.arms import plan_arms
from grpo_plugins.sweep.runs import FINISHED, Run


def arms(recipes, *overrides):
    return {arm.name: list(arm.overrides) for arm in plan_arms(recipes, overrides)}


def test_arms_are_every_recipe_with_every_value():
    found = arms("grpo,papers/dapo", "+task=math", "data.train_files=[a,b]", "grpo.kl=null,k3")
    assert list(found) == ["grpo_kl-null", "grpo_kl-k3", "papers-dapo_kl-null", "papers-dapo_kl-k3"]
    assert found["grpo_kl-k3"] == ["+task=math", "data.train_files=[a,b]", "grpo.kl=k3"]


def test_a_baseline_runs_once_beside_another_methods_options():
    eps = "grpo.options.abc.eps3"
    expected = {"grpo": [], "abc_grpo_eps3-0.1": [f"{eps}=0.1"], "abc_grpo_eps3-0.3": [f"{eps}=0.3"]}
    assert arms("grpo,abc_grpo", f"{eps}=0.1,0.3") == expected
    assert len(arms("grpo,deepseek_v32", "grpo.options.off_policy_mask.delta=0.1,0.5")) == 3
    assert len(arms("grpo", "grpo.corrections=[],[icepop]", "grpo.options.icepop.low=0.1,0.5")) == 3
    shapers = arms("grpo", "grpo.shapers=[],[overlong]", "grpo.options.overlong.factor=2")
    assert list(shapers.values()) == [
        ["grpo.shapers=[]"],
        ["grpo.shapers=[overlong]", "grpo.options.overlong.factor=2"],
    ]


def test_any_value_stays_text_and_gets_a_folder_of_its_own():
    values = ["'../a b'", "'../a;b'", "'a,b=$x'", "org/Model", "x" * 300]
    found = arms("grpo", f"++data.tag={','.join(values)}", "a.n=range(2)", "b.n=1,2")
    assert {overrides[0] for overrides in found.values()} == {f"++data.tag={value}" for value in values}
    assert len(found) == 20
    assert all(len(name) < 120 and not set(name) & set("/ ;$=,") for name in found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("grpo,dpao", "Did you mean dapo"),
        ("grpo,dapo grpo.options.abc.eps3=0.1", "no arm uses the plugin abc"),
        ("grpo seed=1,2", "use --seeds"),
        ("grpo a=interval(0,1)", "list the values"),
        ("grpo a=range(0,1000000000)", "200 arms"),
        ("grpo a=shuffle(range(0,1e18))", "200 arms"),
        ("grpo a=range(1,5,0)", "step that is not 0"),
        ("grpo a=range(1,5,0.0)", "step that is not 0"),
        ("grpo a=range(1,nan)", "needs numbers"),
        ("grpo a=1,2 a=3", "twice"),
        ("grpo a=1,,2", "Cannot read the override"),
    ],
)
def test_a_bad_sweep_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        arms(*arguments.split())


def test_a_finished_run_may_be_lengthened_but_not_otherwise_changed(tmp_path):
    def planned(rate=1, steps=5, loss="ppo"):
        (tmp_path / "mine.yaml").write_text(f"grpo: {{loss: {loss}}}")
        overrides = [f"optim.lr={rate}", f"trainer.total_training_steps={steps}"]
        return Run(*plan_arms(str(tmp_path / "mine.yaml"), overrides), 1, tmp_path)

    planned().note_start()
    assert not planned(rate=2).is_done()
    (tmp_path / "mine/seed-1" / FINISHED).touch()
    assert (planned().is_done(), planned(steps=9).is_done()) == (True, False)
    for change, key in (({"rate": 2}, "optim.lr"), ({"loss": "abc"}, "grpo.loss")):
        with pytest.raises(ConfigError, match=f"other values of {key}"):
            planned(**change).is_done()


def finished_run(folder, steps, schedule="constant"):
    """Return a function that plans the same run with another length."""

    def planned(steps):
        return Run(*plan_arms("grpo", [f"trainer.total_training_steps={steps}"]), 1, folder)

    config = {
        "data": {"train_files": str(folder / "train"), "val_files": [str(folder / "val")]},
        "reward": {"custom_reward_function": {"path": str(folder / "reward")}},
        "actor_rollout_ref": {"actor": {"optim": {"lr_scheduler_type": schedule}}},
        "trainer": {"total_training_steps": steps},
    }
    for name in ("train", "val", "reward"):
        (folder / name).write_text("first")
    (started := planned(steps)).note_start()
    OmegaConf.save(config, started.folder / "config.yaml")
    (started.folder / "run.json").write_text(json.dumps({"made_from": made_from(config)}))
    (started.folder / FINISHED).touch()
    return planned


@pytest.mark.parametrize("name", ["train", "val", "reward"])
def test_a_sweep_does_not_go_on_after_one_of_its_files_has_changed(tmp_path, name):
    planned = finished_run(tmp_path, 5)
    (tmp_path / name).write_text("first")
    assert planned(5).is_done()
    (tmp_path / name).write_text("second")
    with pytest.raises(ConfigError, match=rf"other content in the files of \S*{name}"):
        planned(5).is_done()


@pytest.mark.parametrize(
    ("schedule", "steps", "message"),
    [("constant", 3, "only be raised"), ("constant", "null", "only be raised"), ("cosine", 9, "learning rate")],
)
def test_a_finished_run_must_be_the_start_of_the_longer_one(tmp_path, schedule, steps, message):
    with pytest.raises(ConfigError, match=message):
        finished_run(tmp_path, 5, schedule)(steps).is_done()


@pytest.mark.parametrize("machine", ["fsdp", "megatron"])
def test_seed_sets_every_seed_that_a_run_reads(machine):
    def seeds(config):
        values = flatten(OmegaConf.to_container(config))
        return {key: value for key, value in values.items() if key.endswith("seed") and not key.startswith("critic.")}

    config = composed(f"+machine={machine}", "+task=math", "+recipe=grpo")
    unset = seeds(config)
    apply_seed(config)
    assert seeds(config) == unset
    config.seed = 0
    apply_seed(config)
    assert seeds(config) == dict.fromkeys(unset, 0)


@pytest.mark.slow
def test_a_sweep_goes_on_past_a_failed_run_and_skips_a_finished_one(tmp_path):
    flags = ["trainer.total_training_steps=2", "trainer.val_before_train=false", "trainer.test_freq=-1"]
    (taken := tmp_path / "out/grpo/seed-1").mkdir(parents=True)
    with (taken / "verl.log").open("w") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        first = run([*CLI, "sweep", "grpo,dr_grpo", "--out", "out", *flags], tmp_path)
    assert first.status == 1, first.stderr
    assert "1 of 2 runs failed" in first.stderr
    assert "- grpo/seed-1: Another run is using" in first.stderr
    assert "step 2/2" in first.stdout
    config = OmegaConf.load(tmp_path / "out/dr_grpo/seed-1/config.yaml")
    assert (config.grpo.estimator, config.actor_rollout_ref.rollout.seed) == ("dr_grpo", 1)
    assert not first.survivors()

    shutil.copytree(tmp_path / "out/dr_grpo/seed-1", taken, dirs_exist_ok=True)  # spares the test a second run
    again = run([*CLI, "sweep", "grpo,dr_grpo", "--out", "out", *flags], tmp_path).ok()
    assert "0 of 2 runs are left" in again.stdout
    assert "\ngrpo: 1 run\ndr_grpo: 1 run\n" in again.stdout
    assert "too few seeds" in (tmp_path / "out/report.html").read_text()
