import json

import pytest
from support.rig import composed

from grpo_plugins.hosts.verl.run_folder import MetricsFile, describe_run, resume_problems
from grpo_plugins.hosts.verl.settings import method_of


def steps(path):
    return [json.loads(line)["step"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("resumed", "kept"), [(2, [0, 1, 2]), (0, [])])
def test_a_resume_keeps_earlier_steps_and_sets_the_rest_aside(tmp_path, resumed, kept):
    path = tmp_path / "metrics.jsonl"
    first = MetricsFile(path, 0)
    for step in range(4):
        first.log({"x": step}, step)
    path.write_text(before := path.read_text() + '{"step": 4, "da')
    MetricsFile(path, resumed).log({}, resumed + 1)
    assert steps(path) == [*kept, resumed + 1]
    assert [backup.read_text() for backup in tmp_path.glob("*superseded*")] == [before]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("grpo.skip_dead_work=false", None),
        ("trainer.total_training_steps=9", None),
        ("grpo.options.ppo.clip_high=0.3", "grpo.options.ppo.clip_high was 0.2"),
        ("grpo.estimator=dr_grpo", "grpo.estimator was zscore"),
        ("actor_rollout_ref.model.path=other", "model.path was"),
        ("trainer.resume_mode=disable", "overwrite"),
    ],
)
def test_checkpoints_are_continued_only_by_the_same_method(tmp_path, change, message):
    flags = ["+recipe=grpo", f"run_dir={tmp_path}", f"trainer.default_local_dir={tmp_path}"]
    describe_run(config := composed(*flags), method_of(config))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    problems = resume_problems(config := composed(*flags, change), method_of(config))
    assert [message in problem for problem in problems] == [True] * bool(message)
