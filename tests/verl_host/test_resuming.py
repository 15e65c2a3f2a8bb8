"""What a resumed run must share with its checkpoint: the reward, the prompts' form and the toy, by their content."""

import hashlib
import json
import os
import shlex
from importlib import import_module
from random import Random

import numpy as np
import pytest
from omegaconf import open_dict
from support import settings

from grpo_plugins.hosts.verl.run.folder import describe_run, metric_files
from grpo_plugins.hosts.verl.run.resuming import description, resume_problems
from grpo_plugins.hosts.verl.run.state import STATE_FILE
from grpo_plugins.hosts.verl.settings import method_of
from grpo_plugins.provenance import content
from grpo_plugins.toys.assets import MODULES

REWARD, THINKING = "reward.custom_reward_function", "+data.apply_chat_template_kwargs.enable_thinking"


def configured(line):
    with open_dict(config := settings.configured(line)):
        del config["hydra"]  # as the trainer gets it
    return config


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Saves step 5 as a release did. Returns a function that gives the problems of resuming with other flags."""
    monkeypatch.chdir(tmp_path)
    for name, text in {"a.py": "first", "copy.py": "first", "b.py": "second"}.items():
        (tmp_path / name).write_text(text)

    def save(flags, release="0.4.0", recipe="grpo"):
        start = f"+recipe={recipe} run_dir=. trainer.default_local_dir=."
        describe_run(config := configured(f"{start} {flags}"), method := method_of(config))
        record = description(config, method) | {"format_version": 1}
        if release != "0.4.0":
            del record["made_from"]
            record["data"] = ["sha256:0"] if "grpo-plugins/toy" in flags else [config.data.train_files]
        if release == "0.2.0":
            del record["data"], record["settings"]
        (tmp_path / "global_step_5").mkdir(exist_ok=True)
        np.savez(tmp_path / "global_step_5" / STATE_FILE, record=json.dumps(record))
        (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
        return lambda flags: "".join(resume_problems(config := configured(f"{start} {flags}"), method_of(config)))

    return save


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "0.4.0"])
def test_another_reward_or_chat_template_is_refused(saved, release):
    usual = f"{REWARD}.path=a.py +{REWARD}.reward_kwargs.endpoint=here {THINKING}=false"
    problems = saved(usual, release)
    assert problems(f"{usual} {REWARD}.path=copy.py +{REWARD}.reward_kwargs.endpoint=there") == ""
    for change, message in {
        f"{REWARD}.path=b.py": "path held other code",
        f"{REWARD}.path=pkg://grpo_plugins.rewards.scores": "path held other code",
        f"+{REWARD}.reward_kwargs.strict=true": "reward_kwargs was None",
        "reward.reward_manager.name=dapo": "name was naive",
        f"{THINKING}=true": "was {'enable_thinking': False}",
        "actor_rollout_ref.model.custom_chat_template=x": "custom_chat_template was None",
        "trainer.total_training_steps=4": "is past trainer.total_training_steps=4",
    }.items():
        assert message in problems(f"{usual} {change}")


@pytest.mark.parametrize(
    ("recipe", "now", "as_it_was"),
    [
        (
            "rl_zvp",
            "",
            "grpo.aggregation=seq-mean-token-mean grpo.updates_per_rollout=1 "
            "grpo.options.entropy_on_ties.clip_high=0.2 grpo.options.mark_ties.right_above=0",
        ),
        ("gdpo", "grpo.options.decoupled.rewards=[acc,format]", "grpo.options.decoupled.rewards=[reward,acc]"),
    ],
)
def test_a_run_whose_recipe_has_changed_is_told_how_to_go_on(saved, recipe, now, as_it_was):
    problems = saved(as_it_was, "0.3.0", recipe)
    advice = shlex.split(problems(now).split("`")[1])
    assert len(advice) == len(as_it_was.split())
    assert problems(" ".join([now, *advice])) == ""


def test_an_edit_to_the_users_reward_counts_and_an_upgrade_of_ours_does_not(saved, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    for path in ("mine/score.py", "pkg://mine.score"):
        (tmp_path / "mine/score.py").write_text("first")
        problems = saved(f"{REWARD}.path={path}")
        (tmp_path / "mine/score.py").write_text("edited")
        assert "held other code" in problems(f"{REWARD}.path={path}")
    assert content("pkg://grpo_plugins.rewards.scores") == "pkg://grpo_plugins.rewards.scores"


def test_an_edit_to_the_models_chat_template_counts(saved, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("first")
    problems = saved(model := f"actor_rollout_ref.model.path={tmp_path}")
    (tmp_path / "chat_template.jinja").write_text("edited")
    assert "chat_template.jinja held other code" in problems(model)


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "0.4.0"])
def test_a_toy_run_resumes_wherever_the_toy_is_cached(saved, release):
    def toy(folder):
        return f"data.train_files={folder}/train.parquet actor_rollout_ref.model.path={folder}/model"

    problems = saved(toy("/gone/grpo-plugins/toy_math-0123456789ab"), release)
    assert problems(toy("/here/grpo-plugins/toy_math-ba9876543210")) == ""
    assert "held other data" in problems(toy("/here/grpo-plugins/toy_sorting-ba9876543210"))


@pytest.mark.parametrize(
    ("task", "digest"),
    {"toy_math": "2c5dcd387eba", "toy_constraints": "6b32da55f9cf", "toy_sorting": "ed0987dd30b4"}.items(),
)
def test_a_released_toy_keeps_its_problems_and_words(task, digest):
    """Stored runs resume on today's toy, so a toy that changes these needs a new name."""
    toy = import_module(f"grpo_plugins.toys.{MODULES[task]}").build()
    problems = [(each.wordings, each.ground_truth) for each in (*toy.train, *toy.held_out)]
    random = Random(0)
    words = sorted({word for each in toy.lessons or toy.train for word in each.demonstrate(random).split()})
    assert hashlib.sha256(json.dumps([problems, words]).encode()).hexdigest()[:12] == digest


def test_a_run_records_what_was_changed_on_resuming(saved, tmp_path):
    saved(f"{REWARD}.path=a.py")
    for path, changed in (("b.py", {"5": [f"{REWARD}.path"]}), ("a.py", {})):
        config = configured(f"+recipe=grpo run_dir=. trainer.default_local_dir=. {REWARD}.path={path}")
        describe_run(config, method_of(config))
        assert json.loads((tmp_path / "run.json").read_text())["changed_after"] == changed


@pytest.mark.parametrize(
    ("flags", "name"),
    [("seed=2", "dapo/seed-2"), ("seed=2 trainer.experiment_name=mine", "mine-dapo-seed-2"), ("", "seed-2")],
)
def test_dashboards_get_the_runs_name_and_folder(tmp_path, monkeypatch, flags, name):
    monkeypatch.setattr(os, "environ", {})
    folder = tmp_path / "clip/dapo/seed-2"
    config = configured(f"+recipe=grpo run_dir={folder} trainer.logger=[file] {flags}")
    checkpoints = config.trainer.default_local_dir
    assert folder / "metrics.jsonl" in metric_files(config)
    assert (config.trainer.experiment_name, config.trainer.default_local_dir) == (name, checkpoints)
    assert (os.environ["TENSORBOARD_DIR"], os.environ["WANDB_DIR"]) == (f"{folder}/tensorboard", str(folder))
    assert os.getenv("WANDB_RUN_GROUP") == ("clip/dapo" if flags else None)
