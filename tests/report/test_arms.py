"""Which runs are pooled, and what their groups are called."""

from pathlib import Path

import pytest

N, OPTIM = "actor_rollout_ref.rollout.n", "actor_rollout_ref.actor.optim"
STOCK = [{"critic/score/mean": 0.5}]


@pytest.fixture
def groups(report):
    def call(*arguments):
        status, output = report(*arguments, "--force")
        assert status == 0, output
        lines = (line.rpartition(": ") for line in output.splitlines() if line.endswith((" run", " runs")))
        return {label: int(count.split()[0]) for label, _, count in lines}

    return call


def test_seeds_paths_logging_and_length_do_not_separate_runs(write_run, groups):
    write_run("runs/a", recipe="grpo")
    incidental = {
        "data.seed": 2,
        "actor_rollout_ref.actor.data_loader_seed": 2,
        "trainer.total_training_steps": 99,
        "trainer.logger": ["wandb"],
        "trainer.experiment_name": "b",
        "actor_rollout_ref.rollout.trace.experiment_name": "b",
        "trainer.default_local_dir": "/b",
        "trainer.resume_mode": "resume_path",
        "trainer.resume_from_path": "/b/global_step_5",
        "grpo.options.unused.eps": 1,
    }
    write_run("runs/deeper/b", typed=incidental, recipe="grpo")
    assert groups("runs", "runs/a", "runs/a/../a/metrics.jsonl") == {"grpo": 2}


@pytest.mark.parametrize(
    "key",
    [
        "reward.custom_reward_function.reward_kwargs.auth_token",
        "sources.chat.options.headers.Authorization",
        "ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN",
        "ray_kwargs.ray_init.runtime_env.env_vars.AWS_SECRET_ACCESS_KEY",
    ],
)
def test_a_secret_neither_separates_runs_nor_is_shown(write_run, groups, key):
    for name in "ab":
        write_run(f"runs/{name}", typed={key: f"hush-{name}"}, recipe="grpo")
    assert groups("runs") == {"grpo": 2}
    [page] = Path().glob("*.html")
    assert "hush" not in page.read_text()


@pytest.mark.parametrize(
    ("both", "second", "label"),
    [
        ({}, {f"{OPTIM}.lr": 1e-5}, "optim.lr=1e-05"),
        ({}, {"data.seed_prompts": "x"}, "data.seed_prompts=x"),
        ({f"{OPTIM}.lr_scheduler_type": "cosine"}, {"trainer.total_training_steps": 9}, "training_steps=9"),
        ({f"{OPTIM}.lr_warmup_steps_ratio": 0.1}, {"trainer.total_training_steps": 9}, "training_steps=9"),
        ({"trainer.resume_mode": "resume_path"}, {"trainer.resume_from_path": "/other"}, "resume_from_path=/other"),
        ({"data.train_files": f"/a/{'x' * 40}"}, {"data.train_files": f"/b/{'x' * 40}"}, f"=/b/{'x' * 40}"),
    ],
)
def test_another_setting_is_another_group_even_under_one_name(write_run, groups, both, second, label):
    write_run("runs/a", config=both)
    write_run("runs/b", config=both | second)
    for argument in ("runs", "mine=runs"):
        found = groups(argument)
        assert list(found.values()) == [1, 1]
        assert list(found)[1].endswith(label)


def test_an_option_in_use_separates_runs(write_run, groups):
    for name, clip in (("a", 0.2), ("b", 0.3)):
        write_run(name, method={"grpo.options.ppo.clip_high": clip})
    assert groups(".") == {"zscore + ppo, ppo.clip_high=0.2": 1, "zscore + ppo, ppo.clip_high=0.3": 1}


def test_labels_name_the_recipe_and_what_the_user_changed(write_run, groups):
    common = {f"{OPTIM}.lr": 1e-6}
    write_run("1", typed=common, recipe="grpo", task="math")
    write_run("2", typed=common | {N: 2}, config={"actor_rollout_ref.actor.rollout_n": 2}, recipe="grpo", task="math")
    write_run("3", typed=common | {"grpo.loss": "abc"}, recipe="grpo", task="math")
    write_run("4", config={"grpo.kl": "k3"}, recipe="grpo", own_recipe="mine_0123abcd", task="math")
    write_run("5", config={"grpo.estimator": "dr_grpo"}, recipe="dr_grpo", papers="dr_grpo", task="math")
    assert list(groups(".")) == ["grpo", "grpo, rollout.n=2", "grpo, loss=abc", "mine", "papers/dr_grpo"]
    write_run("6", config={"data.train_files": "other"}, recipe="grpo", task="constraints")
    assert list(groups("1", "6"))[1] == "grpo, constraints"


def test_stock_logs_pool_only_by_name(write_log, groups):
    for name in ("lr=1/a", "lr=1/b", "other/a"):
        write_log(f"{name}.jsonl", STOCK)
    assert groups("lr=1", "other") == {"lr=1/a": 1, "lr=1/b": 1, "other/a": 1}
    assert groups("G=8=lr=1", "G=8=other/a.jsonl") == {"G=8": 3}
    assert groups("first=*/a.jsonl", "lr=1") == {"first": 2, "b": 1}


def test_a_link_back_to_a_parent_folder_is_followed_once(write_run, groups):
    write_run("runs/a", recipe="grpo")
    Path("runs/loop").symlink_to(".")
    assert groups("runs") == {"grpo": 1}
