"""What is read from the data, and from one call of the reward function, before a run."""

import json
import shlex
import sys
import time

import psutil
import pyarrow
import pyarrow.parquet
import pytest
from support.models import random_model, save_setup
from support.settings import configured
from typer.testing import CliRunner

from grpo_plugins import GrpoError
from grpo_plugins.cli import app
from grpo_plugins.hosts.verl.checks import data as data_checks
from grpo_plugins.hosts.verl.checks import prompt_lengths
from grpo_plugins.hosts.verl.checks.data_files import find_splits
from grpo_plugins.hosts.verl.checks.model_files import load_model_files
from grpo_plugins.hosts.verl.checks.preflight import Review, preflight
from grpo_plugins.hosts.verl.checks.reward import check_reward
from grpo_plugins.hosts.verl.settings import method_of


def user(text):
    return [{"role": "user", "content": text}]


def constraints(name):
    truth = json.dumps({"instruction_id_list": [name], "kwargs": [{}]})
    return {"reward_model": {"ground_truth": truth}}


ROW = {"prompt": user("x"), "data_source": "mine", "reward_model": {"ground_truth": "1"}}
LONG = {"prompt": user("x " * 9)}
FILTER = "data.filter_overlong_prompts=true"
SHORT = "data.max_prompt_length=8 data.train_batch_size=1"


@pytest.fixture(scope="module")
def model_flag(tmp_path_factory):
    return save_setup(tmp_path_factory.mktemp("setup"), random_model())[0]


@pytest.fixture(scope="module")
def model(model_flag):
    return load_model_files(configured(model_flag))


@pytest.fixture
def with_data(tmp_path, model_flag):
    def build(flags, train=({},), val=({},)):
        for name, rows in (("train", train), ("val", val)):
            rows = [{key: value for key, value in (ROW | row).items() if value != "absent"} for row in rows]
            table = pyarrow.Table.from_pylist(rows or [ROW]).slice(0, len(rows))
            pyarrow.parquet.write_table(table, tmp_path / f"{name}.parquet")
        files = f"data.train_files={tmp_path}/train.parquet data.val_files={tmp_path}/val.parquet"
        return configured(f"{model_flag} {files} {SHORT} {flags if '+recipe' in flags else f'+recipe=grpo {flags}'}")

    return build


@pytest.fixture
def review(with_data):
    def run(*args, **kwargs):
        review = Review(with_data(*args, **kwargs))
        review.read_inputs(must_be_here=True, quick=True)
        review.conclude()
        return review.findings

    return run


@pytest.mark.parametrize(
    ("flags", "train", "val", "message"),
    [
        ("data.train_batch_size=2", [{}], [{}], "1 rows, fewer than"),
        ("data.train_batch_size=2 data.train_max_samples=1", [{}, {}], [{}], "1 rows, fewer than"),
        (f"data.train_batch_size=2 {FILTER}", [{}, LONG], [{}], "1 rows once over-long prompts are dropped"),
        ("", [{}], [], "validation data has no rows"),
        (FILTER, [{}], [LONG], "validation data has no rows once"),
        ("", [{}, LONG], [{}], r"1 prompt.s. have more than 8 tokens, up to 9 .*train.parquet, row 1"),
        ("", [{}], [LONG], "data.val_files: 1 prompt.*would stop at the first"),
        ("", [{"prompt": "x"}], [{}], "row 0: a prompt must be a list of messages"),
        ("", [{}, {"prompt": None}], [{}], "row 1: a prompt must be"),
        ("", [{}, {"prompt": user(None)}], [{}], "row 1: a prompt must be"),
        ("data.prompt_key=question", [{}], [{}], "no column 'question'. Its columns are prompt"),
        ("", [{}], [{"data_source": "absent"}], "val.parquet has no column 'data_source'"),
        ("", [{"reward_model": {"groundtruth": "1"}}], [{}], "Did you mean groundtruth"),
        ("data.train_files=rows.csv", [{}], [{}], "verl reads only .parquet"),
        ("data.train_files=none*.parquet", [{}], [{}], "there is no file none"),
        ("+recipe=ta_grpo", [{}], [{}], "no column 'rephrasings'.*Add it with"),
        ("+recipe=ta_grpo", [{"rephrasings": []}, {"rephrasings": [user("x"), user("y " * 9)]}], [{}], "usable"),
        ("+recipe=ta_grpo", [{"rephrasings": [user("y")], "images": ["cat.png"]}], [{}], "multimodal"),
        ("+task=code", [{}], [{}], "row 0: The tests must be a list"),
        ("+task=code +reward.custom_reward_function.reward_kwargs.time=1", [{}], [{}], "time is not an option"),
        ("+task=judge", [{}], [{}], "reward_kwargs.endpoint is required"),
        ("", [{}], [{"data_source": "apps"}], "would run the model's code on this machine"),
        ("+task=math", [{}, {"reward_model": {"ground_truth": " "}}], [{}], "row 1: The reference answer"),
        (
            "+task=constraints",
            [constraints("punctuation:no_comma")],
            [constraints("punctuation:no_comma"), constraints("punctuation:no_coma")],
            "val.parquet, row 1.*no_coma.*no_comma",
        ),
    ],
)
def test_faults_in_the_data(review, flags, train, val, message):
    with pytest.raises(GrpoError, match=message):
        review(flags, train, val)


def test_long_prompts_that_the_user_lets_go_are_counted(review):
    assert review(FILTER, [{}, LONG, LONG])["training data"] == "3 rows; 2 over 8 tokens are dropped"
    for truncation, part in {"left": "start", "right": "end", "middle": "middle"}.items():
        found = review(f"data.truncation={truncation}", val=[LONG])["validation data"]
        assert found == f"1 rows; 1 over 8 tokens lose their {part}"


def test_a_prompts_length_includes_the_schemas_of_its_tools(with_data, tmp_path):
    schema = {"type": "function", "function": {"name": "search", "description": "word " * 9}}
    schema["function"]["parameters"] = {"type": "object", "properties": {}, "required": []}
    (tmp_path / "tools.yaml").write_text(json.dumps({"tools": [{"class_name": "never.Built", "tool_schema": schema}]}))
    config = with_data(f"actor_rollout_ref.rollout.multi_turn.tool_config_path={tmp_path}/tools.yaml")
    template = "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %} {{ messages[0].content }}"
    config.actor_rollout_ref.model.custom_chat_template = template
    preflight(config)
    config.actor_rollout_ref.rollout.agent.default_agent_loop = "tool_agent"
    with pytest.raises(GrpoError, match="more than 8 tokens, up to 10"):
        preflight(config)


def test_a_template_that_rejects_a_prompt_is_reported(with_data):
    config = with_data(FILTER)
    config.actor_rollout_ref.model.custom_chat_template = "{{ raise_exception('System role not supported') }}"
    with pytest.raises(GrpoError, match="row 0: the chat template fails on this prompt: System role"):
        preflight(config)


@pytest.mark.parametrize(
    ("module", "limit", "note"),
    [(prompt_lengths, "SAMPLE_PROMPTS", "the other 1"), (data_checks, "SAMPLE_ROWS", "first 1")],
)
def test_what_a_sample_misses_is_said_and_the_run_still_refuses_it(review, with_data, monkeypatch, module, limit, note):
    monkeypatch.setattr(module, limit, 1)
    rows = [{"prompt": user("x" * 50)}, LONG]  # more bytes, fewer tokens
    assert note in review("", rows)["training data"]
    with pytest.raises(GrpoError, match="more than 8 tokens"):
        preflight(with_data("", rows))


def test_files_are_read_as_verl_reads_them(review, tmp_path):
    (tmp_path / "array.json").write_text(json.dumps([ROW, ROW], indent=2))
    for part in "ab":
        (tmp_path / f"{part}.jsonl").write_text(json.dumps(ROW) + "\n")
    lines = review(f"data.train_files=[{tmp_path}/array.json,{tmp_path}/*.jsonl,hdfs://more.parquet]")
    assert lines["training data"].startswith("4 rows;")
    assert "hdfs://more.parquet is not on this machine" in lines["training data"]
    (tmp_path / "broken.parquet").write_text("prompt,answer")
    with pytest.raises(GrpoError, match=r"Cannot read .*broken.parquet"):
        review(f"data.val_files={tmp_path}/broken.parquet")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(GrpoError, match=r"grpo-plugins\[math\]"):
        preflight(configured("+task=math +recipe=grpo data.train_files=on_the_cluster.parquet"))


@pytest.fixture
def call_reward(with_data, model, tmp_path):
    def call(body, flags="", row=None, seconds=60):
        imports = "import os, subprocess, time"
        (tmp_path / "reward.py").write_text(f"{imports}\ndef compute_score(ground_truth, **_):\n    {body}\n")
        config = with_data(f"reward.custom_reward_function.path={tmp_path}/reward.py {flags}", [row or {}])
        files = find_splits(config, must_be_here=True)[0].files
        return check_reward(config, method_of(config), model.tokenizer, files, seconds)

    return call


@pytest.mark.parametrize(
    ("body", "failure"),
    [
        ("return {}['answer']", "raised KeyError: 'answer'"),
        ("return None", "returned None, not a finite number"),
        ("return float('nan')", "returned nan"),
        ("os._exit(3)", "ended its process"),
    ],
)
def test_a_failed_call_is_described(call_reward, body, failure):
    assert failure in call_reward(body)[1]


def test_the_reward_is_called_for_each_data_source_of_both_splits(with_data, tmp_path):
    body = "return {'a': 1, 'c': 0}[data_source]"
    (tmp_path / "reward.py").write_text(f"def compute_score(data_source, **_):\n    {body}\n")
    train = [{"data_source": source} for source in "a" * 1500 + "bbca"]
    config = with_data(f"reward.custom_reward_function.path={tmp_path}/reward.py", train, [{"data_source": "d"}])
    review = Review(config)
    review.read_inputs(must_be_here=True, quick=True)
    first, second = review.call_reward().splitlines()
    assert first.endswith(
        f"row 1500 of {tmp_path}/train.parquet (data source b), the reward function raised KeyError: 'b'"
    )
    assert f"row 0 of {tmp_path}/val.parquet (data source d)" in second
    assert [line[:4] for line in review.findings["reward"].splitlines()] == ["a: 1", "WARN", "c: 0", "WARN"]


def test_a_hanging_reward_is_ended_with_what_it_started(call_reward, tmp_path):
    body = f"open('{tmp_path}/pid', 'w').write(str(subprocess.Popen(['sleep', '99']).pid)); time.sleep(99)"
    assert "did not return within 2 s" in call_reward(body, seconds=2)[1]
    pid, deadline = int((tmp_path / "pid").read_text()), time.monotonic() + 10
    while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline


def test_verls_own_command_refuses_a_column_that_neither_the_data_nor_the_reward_has(with_data):
    gsm8k = {"data_source": "openai/gsm8k"}
    with pytest.raises(GrpoError, match="no column 'n_constraints'"):
        preflight(with_data("+recipe=mdp_grpo", [gsm8k]))
    no_comma = [constraints("punctuation:no_comma")]
    assert preflight(with_data("+task=constraints +recipe=mdp_grpo", no_comma, no_comma)) is None


def test_a_sampler_may_read_its_column_from_extra_info(review):
    assert review("+recipe=ta_grpo", [{"extra_info": {"rephrasings": [user("y")]}}])["training data"]


def test_faults_in_the_settings_and_in_both_splits_come_in_one_error(review):
    with pytest.raises(GrpoError, match=r"(?s)^3 problems.*use_v1.*data.train_files: 1 prompt.*validation data has no"):
        review("trainer.use_v1=false", [LONG], [])


def test_a_misspelled_reward_is_refused(call_reward):
    with pytest.raises(GrpoError, match=r"cannot be loaded.*scor"):
        call_reward("return 1", "reward.custom_reward_function.name=scor")


def test_an_estimators_column_may_come_from_the_reward_the_data_or_extra_info(call_reward):
    anchor, reported = "grpo.estimator=dual_anchor", "return {'score': float(ground_truth), 'n_constraints': 2}"
    assert call_reward(reported, anchor) == ("mine: 1 for a made-up response; reports n_constraints, score", None)
    for row in ({"n_constraints": 2}, {"extra_info": {"n_constraints": 2}}):
        assert call_reward("return 0", anchor, row)[1] is None
    with pytest.raises(
        GrpoError, match=r"no column 'n_constraints'.*dual_anchor reads it. Did you mean n_constraint\?"
    ):
        call_reward("return 0", anchor, {"n_constraint": 2})
    with pytest.raises(GrpoError, match="metric=passed is no column"):
        call_reward("return 0", "grpo.dynamic_sampling={metric:passed}")


@pytest.mark.parametrize("split", ["train", "val"])
def test_prompts_that_ask_for_another_answer_format_are_refused_with_the_fix(review, tmp_path, split):
    request = 'Remember to put your answer on its own line after "Answer:".'
    rows = {split: [{"prompt": user(f"What is {n} + 1?\n\n{request}")} for n in range(2)]}
    math = "reward.custom_reward_function.path=pkg://grpo_plugins.rewards.scores "
    math += "reward.custom_reward_function.name=math_score data.max_prompt_length=200"
    assert review("data.max_prompt_length=200", **rows)
    with pytest.raises(GrpoError, match=f"would score 0.*in data.{split}_files") as refusal:
        review(math, **rows)
    _, *arguments = shlex.split(str(refusal.value).split("`")[1])
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert review(f"{math} data.{split}_files={tmp_path}/{split}.prepared.parquet", **rows)
