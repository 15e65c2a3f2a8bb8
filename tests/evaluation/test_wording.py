"""Raw problems are worded as a run's own data was."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo_plugins.data.prepare import prepare_dataset
from grpo_plugins.data.settings import MATH_INSTRUCTION, PrepareSettings, Task
from grpo_plugins.evaluation.problems import read_problems
from grpo_plugins.evaluation.wording import Wording, wording_of

SUM = {"question": "What is 1 + 1?", "answer": 2}
CHOICE = {"question": "Which is even?", "options": ["three", "four"], "answer": "B"}
CLAIM = {"question": "Is 7 prime?", "answer": "True"}
NO_COMMA = {"prompt": "Say hi, with no comma.", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}


@pytest.fixture
def prepared(tmp_path):
    def files(row, name="train", task="math", **options):
        raw, out = tmp_path / f"{name}.jsonl", tmp_path / f"{name}.parquet"
        raw.write_text(json.dumps(row))
        prepare_dataset(str(raw), out, PrepareSettings(task=task, val_fraction=0, **options))
        return raw, out

    return files


def read(path, task, trained_on):
    table, notes = read_problems([path], task, lambda task: wording_of(trained_on, task))
    return table["prompt"].to_pylist(), notes[-1]


@pytest.mark.parametrize("task", [Task.math, None])
@pytest.mark.parametrize("row", [SUM, CHOICE, CLAIM])
@pytest.mark.parametrize(
    "options", [{}, {"instruction": "Think.\n\nThen box it."}, {"instruction": "", "system_prompt": "Box it."}]
)
def test_a_raw_file_gets_the_prompts_that_prepare_made_of_it(prepared, task, row, options):
    raw, out = prepared(row, **options)
    prompts, note = read(raw, task, [out])
    assert prompts == pq.read_table(out)["prompt"].to_pylist()
    assert note.endswith("as in the training data.")


def test_constraints_take_the_system_prompt_alone(prepared):
    raw, out = prepared(NO_COMMA, task="constraints", system_prompt="Obey.")
    assert read(raw, Task.constraints, [out])[0] == pq.read_table(out)["prompt"].to_pylist()


def test_what_the_data_does_not_show_is_the_default_and_is_named(prepared, tmp_path):
    raw, brief = prepared(SUM, instruction="Be brief.", system_prompt="Add.")
    _, long = prepared(SUM, "long", instruction="Take your time.", system_prompt="Add.")
    _, own = prepared(SUM | {"question": r"What is 1 + 1? Put the answer in \boxed{}."}, "own", instruction="")
    assert wording_of([brief, long], Task.math) == Wording(MATH_INSTRUCTION, "Add.", is_the_runs=False)
    for files in ([], [tmp_path / "gone.parquet"], [raw], [own]):
        prompts, note = read(raw, Task.math, files)
        assert prompts == [[{"role": "user", "content": f"What is 1 + 1?\n\n{MATH_INSTRUCTION}"}]]
        assert f"`{MATH_INSTRUCTION}` and no system prompt. This may differ from training" in note


def test_a_request_that_the_reward_cannot_read_is_replaced_under_any_wording(prepared, tmp_path):
    _, out = prepared(SUM, instruction="", system_prompt="Box it.")
    prompt = [{"role": "user", "content": "F. Put the answer after ####."}]
    pq.write_table(
        pa.Table.from_pylist([{"prompt": prompt, "reward_model": {"ground_truth": "1"}}]), tmp_path / "f.parquet"
    )
    (prompt,), _ = read(tmp_path / "f.parquet", Task.math, [out])
    assert [message["content"] for message in prompt] == ["Box it.", f"F.\n\n{MATH_INSTRUCTION}"]
