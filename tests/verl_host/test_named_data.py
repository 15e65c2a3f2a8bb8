"""What `check` makes of the files that a run names: their task, their overlap and their agent loops."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.models import random_model, save_setup
from support.settings import configured

from grpo_plugins import GrpoError
from grpo_plugins.cli.check import describe
from grpo_plugins.data.prepare import prepare_dataset
from grpo_plugins.data.settings import PrepareSettings, Task
from grpo_plugins.hosts.verl.checks.agent_loops import agent_loop_problems
from grpo_plugins.hosts.verl.checks.data_files import find_splits
from grpo_plugins.hosts.verl.launch import prepare_launch

ROLLOUT = "actor_rollout_ref.rollout"
AGENT = f"{ROLLOUT}.agent"


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    return save_setup(tmp_path_factory.mktemp("setup"), random_model())


@pytest.fixture
def prepared(tmp_path):
    def file(name, count, **options):
        rows = [{"question": f"What is {n} + 4?", "answer": n + 4} for n in range(count)]
        (tmp_path / "raw.json").write_text(json.dumps(rows))
        prepare_dataset(str(tmp_path / "raw.json"), tmp_path / name, PrepareSettings(task=Task.math, **options))
        return tmp_path / name

    return file


@pytest.fixture
def check(setup, tmp_path):
    return lambda *flags: prepare_launch("grpo", [setup[0], *flags], tmp_path / "out")


def test_a_prepared_file_brings_its_task_and_its_validation_file(check, prepared, tmp_path):
    launch = check(f"data.train_files={prepared('mine.parquet', 60)}")
    assert "+task=math" in launch.arguments
    assert launch.config.data.val_files == str(tmp_path / "mine.val.parquet")
    assert (launch.reward_failure, "overlap" in launch.findings) == (None, False)


def test_under_another_reward_it_brings_only_the_validation_file(check, prepared, tmp_path):
    (tmp_path / "reward.py").write_text("def compute_score(**_):\n    return 1.0\n")
    flags = [f"reward.custom_reward_function.path={tmp_path}/reward.py", "data.train_batch_size=8"]
    launch = check(f"data.train_files=[{prepared('mine.parquet', 60)}]", *flags)
    assert "+task=math" not in launch.arguments
    assert launch.config.data.val_files == [str(tmp_path / "mine.val.parquet")]


def test_validation_problems_that_are_trained_on_are_reported(check, prepared, monkeypatch):
    train = prepared("train.parquet", 40, val_fraction=0)
    test = prepared("test.parquet", 50, val_fraction=0, instruction="Good luck.", system_prompt="Be brief.")
    assert "40 of the 50 problems" in describe(check(f"data.train_files={train}", f"data.val_files={test}"))
    monkeypatch.setattr("grpo_plugins.hosts.verl.checks.data.SAMPLE_CHARACTERS", 1)
    overlap = check(f"data.train_files={train}", f"data.val_files={test}").findings["overlap"]
    assert "1 of the 50 problems" in overlap
    assert "only the first 1 training rows" in overlap


def test_answers_that_no_response_could_match_are_counted(check, prepared):
    path = prepared("mine.parquet", 60)
    rows = pq.read_table(path).to_pylist()
    rows[3]["reward_model"]["ground_truth"] = "2x +"
    pq.write_table(pa.Table.from_pylist(rows), path)
    assert f"1 that no response could get right ({path}, row 3" in describe(check(f"data.train_files={path}"))


def test_a_misspelled_agent_loop_is_refused(check, setup):
    with pytest.raises(GrpoError, match=r"no agent loop 'tool_agnet'\. Did you mean tool_agent"):
        check(*setup[1:], f"{AGENT}.default_agent_loop=tool_agnet")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("format=hemres", "Did you mean hermes"),
        ("format=hermes_v2", None),
        ("tool_config_path=tols.yaml", "there is no file tols.yaml"),
    ],
)
def test_the_tool_loop_needs_its_format_and_its_tools(setting, message):
    config = configured(f"+recipe=grpo {AGENT}.default_agent_loop=tool_agent {ROLLOUT}.multi_turn.{setting}")
    problems = list(agent_loop_problems(config, [], True))
    assert [message in problem for problem in problems] == ([True] if message else [])


@pytest.mark.parametrize(
    ("loops", "names", "message"),
    [
        ("- {name: mine, _target_: my.Loop}", ["mine", "tool_agent"], None),
        ("- {name: mine, _target_: my.Loop}", ["mine", "mien"], "row 1, agent_name: there is no agent loop 'mien'"),
        ("mine: {_target_: my.Loop}", ["mine"], "must be a YAML list"),
        ("- {_target_: my.Loop}", ["mine"], "must be a YAML list"),
        (None, ["mine"], "there is no file"),
    ],
)
def test_the_loops_that_rows_name_must_be_listed(tmp_path, loops, names, message):
    if loops:
        (tmp_path / "loops.yaml").write_text(loops)
    pq.write_table(pa.table({"agent_name": names}), rows := tmp_path / "rows.parquet")
    config = configured(
        f"+recipe=grpo data.train_files={rows} data.val_files={rows} "
        f"{AGENT}.agent_loop_config_path={tmp_path}/loops.yaml"
    )
    problems = list(agent_loop_problems(config, find_splits(config, True), True))
    assert [message in problem for problem in problems] == ([True] if message else [])
