import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.rig import composed

from grpo_plugins import DataError, GrpoError, Method
from grpo_plugins.hosts.verl.run.checkpoints import Checkpoints
from grpo_plugins.hosts.verl.run.folder import MetricsFile, describe_run
from grpo_plugins.hosts.verl.run.resuming import description, resume_problems
from grpo_plugins.hosts.verl.run.state import STATE_FILE, RunState, resumed_checkpoint
from grpo_plugins.hosts.verl.settings import method_of

OPTIM = "actor_rollout_ref.actor.optim"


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


def saved_run(folder, recipe="grpo", *more, state=True):
    """The flags of a run that saved step 5. Without `state`, as version 0.1.0 left it."""
    flags = [f"+recipe={recipe}", f"run_dir={folder}", f"trainer.default_local_dir={folder}", *more]
    describe_run(config := composed(*flags), method := method_of(config))
    (folder / "latest_checkpointed_iteration.txt").write_text("5")
    if state:
        saved = RunState(method)
        if saved.history:
            saved.history.write([7], torch.tensor([[4.0, 1.0]]))
        saved.finish_step(640)
        saved.save(folder / "global_step_5", description(config, method))
    return flags


def problems_of(*flags):
    return resume_problems(config := composed(*flags), method_of(config))


@pytest.mark.parametrize("state", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("grpo.skip_dead_work=false trainer.total_training_steps=9", None),
        ("grpo.options.ppo.clip_high=0.3", "grpo.options.ppo.clip_high was 0.2"),
        ("grpo.estimator=dr_grpo resume_other_method=true", None),
        ("actor_rollout_ref.model.path=other", "model.path was"),
        (f"{OPTIM}.lr=3e-7", "optim.lr was 1e-06"),
        (f"{OPTIM}.betas=[0.9,0.95] {OPTIM}.lr=3e-7 resume_other_method=true", None),
        (f"{OPTIM}.optimizer=SGD resume_other_method=true", "load_contents=[model]"),
        ("data.train_batch_size=64", "data.train_batch_size was 1024"),
        ("data.train_files=other.parquet", "data.train_files held other data"),
        ("actor_rollout_ref.rollout.temperature=0.7", "temperature was 1.0"),
        ("grpo.corrections=[icepop]", "grpo.corrections was []"),
        ("trainer.save_freq=7 trainer.nnodes=2 actor_rollout_ref.actor.ppo_max_token_len_per_gpu=99", None),
        ("trainer.resume_mode=disable", "a fresh start would overwrite"),
        ("trainer.resume_mode=resume_path trainer.resume_from_path=old/global_step_2", "global_step_2 would overwrite"),
    ],
)
def test_checkpoints_are_continued_only_by_the_same_method(tmp_path, change, message, state):
    problems = problems_of(*saved_run(tmp_path, state=state), *change.split())
    assert [message in problem for problem in problems] == [True] * bool(message)


def test_the_method_is_checked_with_no_run_folder_and_for_a_named_checkpoint(tmp_path):
    saved_run(tmp_path)
    named = f"trainer.resume_from_path={tmp_path / 'global_step_5'}"
    assert "grpo.loss was ppo" in problems_of("+recipe=abc_grpo", f"trainer.default_local_dir={tmp_path}")[0]
    assert "grpo.loss was ppo" in problems_of("+recipe=abc_grpo", "trainer.resume_mode=resume_path", named)[0]
    assert "has no effect" in problems_of("+recipe=grpo", named)[0]


@pytest.mark.parametrize("tracker", [None, ""])
def test_with_no_tracker_the_last_whole_checkpoint_is_found(tmp_path, tracker):
    for step in (5, 10):
        (tmp_path / f"global_step_{step}").mkdir()
        torch.save({}, last := tmp_path / f"global_step_{step}/data.pt")
    last.write_bytes(last.read_bytes()[:100])
    if tracker is not None:
        (tmp_path / "latest_checkpointed_iteration.txt").write_text(tracker)
    assert resumed_checkpoint(composed(f"trainer.default_local_dir={tmp_path}")).name == "global_step_5"


def test_another_run_in_the_folder_sets_the_earlier_ones_files_aside(tmp_path):
    saved_run(tmp_path)
    before = [(tmp_path / name).read_text() for name in ("config.yaml", "run.json")]
    saved_run(tmp_path, "dr_grpo")
    assert [path.read_text() for path in sorted(tmp_path.glob("*superseded*"))] == before


def test_state_round_trips_and_a_history_passes_only_to_its_sampler(tmp_path):
    saved_run(tmp_path, "adaptive_grpo")
    same, other = (RunState(Method.from_recipe(r), tmp_path / "global_step_5") for r in ("adaptive_grpo", "grpo"))
    assert (same.rollouts, same.history.read([7, 8]).tolist()) == (640, [[4, 1], [0, 0]])
    assert (other.rollouts, other.history) == (640, None)


def test_state_that_is_newer_or_damaged_is_refused(tmp_path):
    np.savez(tmp_path / STATE_FILE, record=json.dumps({"format_version": 2}))
    with pytest.raises(DataError, match="format version 2"):
        RunState(Method.from_recipe("grpo"), tmp_path)
    (tmp_path / STATE_FILE).write_bytes((tmp_path / STATE_FILE).read_bytes()[:100])
    with pytest.raises(DataError, match="Cannot read"):
        RunState(Method.from_recipe("grpo"), tmp_path)


def test_a_checkpoint_of_verl_alone_counts_as_having_spent_a_whole_batch_on_each_step(tmp_path):
    config = composed(*saved_run(tmp_path, state=False), "data.train_batch_size=2")
    assert Checkpoints(config, method_of(config)).state.rollouts == 5 * 2 * 8


def test_the_data_may_move_but_not_change(tmp_path):
    (data := tmp_path / "train.parquet").write_text("rows")
    flags = saved_run(tmp_path, "grpo", f"data.train_files={data}")
    data.rename(moved := tmp_path / "moved.parquet")
    assert problems_of(*flags, f"data.train_files={moved}") == []
    data.write_text("other rows")
    assert "held other data" in problems_of(*flags)[0]


def test_a_step_that_was_saved_and_never_logged_gets_its_line_once(tmp_path):
    MetricsFile(path := tmp_path / "metrics.jsonl", 0).log({"actor/grad_norm": 1}, 1)
    for _ in range(2):
        MetricsFile(path, 2, {"actor/grad_norm": 2})
    assert steps(path) == [1, 2]


def test_a_save_that_fails_says_why_and_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    config = composed(*saved_run(tmp_path))
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=0))

    def save():
        raise RuntimeError("PytorchStreamWriter failed writing file data/0")

    with pytest.raises(GrpoError, match=r"global_step_6: the disk is full\. The same command resumes from step 5"):
        Checkpoints(config, method_of(config)).save(6, save)
    assert [path.name for path in tmp_path.glob("global_step_*")] == ["global_step_5"]


@pytest.mark.parametrize(
    ("folders", "whole"), [([], False), (["transfer_queue.tmp"], False), (["transfer_queue"], True)]
)
def test_an_asynchronous_checkpoint_is_whole_only_with_its_prompts_in_flight(tmp_path, folders, whole):
    config = composed(*saved_run(tmp_path, "grpo", "grpo.trainer=colocate_async"))
    (tmp_path / "latest_checkpointed_iteration.txt").unlink()
    torch.save({}, tmp_path / "global_step_5/data.pt")
    for name in folders:
        (tmp_path / "global_step_5" / name).mkdir()
    assert resumed_checkpoint(config) == (tmp_path / "global_step_5" if whole else None)


def test_a_checkpoints_step_is_logged_only_in_its_own_run(tmp_path):
    config = composed(*(flags := saved_run(tmp_path)))
    (state := RunState(method_of(config))).metrics = {"actor/grad_norm": 1}
    state.save(tmp_path / "global_step_5", description(config, method_of(config)))
    named = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={tmp_path / 'global_step_5'}"]
    elsewhere = composed(*flags, *named, f"run_dir={tmp_path / 'new'}", f"trainer.default_local_dir={tmp_path / 'new'}")
    assert [Checkpoints(each, method_of(each)).state.metrics for each in (config, elsewhere)] == [state.metrics, {}]


@pytest.mark.parametrize(
    ("flag", "seconds"),
    [("data.train_batch_size=8", 0.05), ("data.train_batch_size=4096", 2), ("trainer.v1.sampler.poll_interval=7", 7)],
)
def test_the_buffer_polls_as_the_recipe_or_the_user_says(flag, seconds):
    assert composed("+recipe=grpo", flag).trainer.v1.sampler.poll_interval == seconds
