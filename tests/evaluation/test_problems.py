import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo_plugins.data.settings import MATH_INSTRUCTION, Task
from grpo_plugins.errors import DataError, GrpoError
from grpo_plugins.evaluation.problems import SOURCE_COLUMN, overlap_notes, read_problems, task_of
from grpo_plugins.evaluation.settings import EvalSettings
from grpo_plugins.evaluation.subject import Subject


@pytest.fixture
def write(tmp_path):
    def file(name, *rows):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(list(rows)), path)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return file


def verl_row(content, source, index=0):
    prompt = [{"content": content, "role": "user"}]
    return {
        "data_source": source,
        "prompt": prompt,
        "reward_model": {"ground_truth": "1"},
        "extra_info": {"index": index},
    }


def seen(table):
    return [(row[SOURCE_COLUMN], row["data_source"], row["prompt"][0]["content"]) for row in table.to_pylist()]


def test_raw_and_prepared_files_are_joined_and_named(write):
    files = [
        write("aime24/test.jsonl", {"problem": "A", "answer": 1}),
        write("amc.parquet", verl_row("B", "math")),
        write("minerva.parquet", verl_row("C", "math", "a text")),
        write("mixed.parquet", *(verl_row("D", "one", index) for index in range(32)), verl_row("E", "two")),
        write("gsm.parquet", verl_row("F. Put the answer after ####.", "openai/gsm8k")),
    ]
    table, notes = read_problems(files, Task.math)
    assert seen(table) == [
        ("aime24", "math", f"A\n\n{MATH_INSTRUCTION}"),
        ("amc", "math", "B"),
        ("minerva", "math", "C"),
        ("one", "one", "D"),
        ("two", "two", "E"),
        ("openai/gsm8k", "openai/gsm8k", f"F.\n\n{MATH_INSTRUCTION}"),
    ]
    assert f"{files[3]}: 33 rows hold 2 different problems, and each counts once." in notes


def test_another_reward_gets_the_prompts_as_they_are(write):
    asks = "F. Put the answer after ####."
    files = [write("a.parquet", verl_row(asks, "openai/gsm8k")), write("b.jsonl", {"question": "G", "answer": 1})]
    assert seen(read_problems(files, None)[0]) == [("openai/gsm8k", "openai/gsm8k", asks), ("b", "b", "G")]


def test_files_with_one_name_are_told_apart(write):
    files = [write(f"{year}/aime.jsonl", {"problem": "A", "answer": 1}) for year in (24, 25)]
    assert read_problems(files, Task.math)[0][SOURCE_COLUMN].to_pylist() == list(map(str, files))


def test_data_for_the_other_reward_is_refused(write):
    path = write("if.jsonl", {"prompt": "Hi", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]})
    assert seen(read_problems([path], task_of(path))[0]) == [("if", "constraints", "Hi")]
    with pytest.raises(DataError, match="--task constraints"):
        read_problems([path], Task.math)


def test_a_row_that_no_response_could_get_right_is_left_out_and_named(write):
    raw = write("a.jsonl", {"problem": "A", "answer": 1}, {"problem": "B", "answer": None})
    cut_off = verl_row("D", "b") | {"reward_model": {"ground_truth": "3x^{2}-"}}
    table, notes = read_problems([raw, write("b.parquet", verl_row("C", "b"), cut_off)], Task.math)
    assert [content[0] for _, _, content in seen(table)] == ["A", "C"]
    missing = verl_row("F", "c") | {"reward_model": {"ground_truth": None}}
    assert seen(read_problems([write("c.parquet", verl_row("E", "c"), missing)], Task.math)[0]) == [("c", "c", "E")]
    assert f"{raw}: Unusable rows, left out: 1" in notes
    assert "  line 2: the answer is missing." in notes
    assert "  row 2: The reference answer '3x^{2}-' is cut off." in notes


def test_a_file_of_mostly_unusable_rows_is_refused(write):
    path = write("a.jsonl", {"problem": "A", "answer": 1}, *({"problem": name, "answer": "proof"} for name in "BC"))
    with pytest.raises(DataError, match=r"(?s)a\.jsonl: Most rows.*line 2"):
        read_problems([path], Task.math)


@pytest.mark.parametrize("task", [Task.math, None])
@pytest.mark.parametrize(
    "numbered",
    [
        lambda n: {},
        lambda n: {"id": f"copy-{n}"},
        lambda n: {"__index_level_0__": n},
        lambda n: {"extra_info": {"index": n, "sample_idx": n, "uuid": f"{n:x}"}},
    ],
)
def test_a_repeated_problem_counts_once_however_its_copies_are_numbered(write, numbered, task):
    questions = ["What is 2 + 5?", "What is 12 times 4?"] * 8
    files = [
        write("a.parquet", *(verl_row(question, "a") | numbered(n) for n, question in enumerate(questions))),
        write("b.jsonl", *({"problem": question, "answer": 1} | numbered(n) for n, question in enumerate(questions))),
    ]
    table, notes = read_problems(files, task)
    assert table[SOURCE_COLUMN].to_pylist() == ["a", "a", "b", "b"]
    assert sum("16 rows hold 2 different problems" in note for note in notes) == 2


@pytest.mark.parametrize(
    ("task", "own"),
    [
        (Task.math, lambda n: {"images": [f"{n}.png"]}),
        (Task.math, lambda n: {"extra_info": {"tools_kwargs": {"table": n}}}),
        (None, lambda n: {"extra_info": {"tests": f"assert f({n})"}}),
        (None, lambda n: {"reward_model": {"ground_truth": ""}, "extra_info": {"task_id": n}}),
    ],
)
def test_one_prompt_may_set_different_problems(write, task, own):
    path = write("a.parquet", *(verl_row("Solve it.", "a") | own(n) for n in range(3)))
    assert len(read_problems([path], task)[0]) == 3


def test_the_reward_still_gets_the_question(write):
    path = write("a.parquet", verl_row("Q. Think.", "a") | {"extra_info": {"question": "Q.", "split": "test"}})
    assert read_problems([path], Task.math)[0]["extra_info"].to_pylist() == [{"index": 0, "question": "Q."}]


def test_problems_that_a_run_trained_on_are_reported(write, tmp_path):
    write("train-0.parquet", *(verl_row(f"Problem: what is {n}/{n}? Be brief.", "train") for n in range(1, 4)))
    files = [write(f"{n}.jsonl", *({"problem": f"What is {m}/{m}?", "answer": 1} for m in (n, 9))) for n in (3, 4)]
    problems, _ = read_problems(files, Task.math)
    shared, unread = overlap_notes(problems, [f"{tmp_path}/train-*.parquet", f"{tmp_path}/gone.parquet"])
    assert shared.startswith("Warning: 1 of the 2 problems of 3 are also in the training data")
    assert "gone.parquet" in unread


def test_with_no_data_a_run_brings_its_validation_files_and_a_model_is_refused():
    for files, expected in (("a.parquet", ["a.parquet"]), (["a.parquet", "b.parquet"], ["a.parquet", "b.parquet"])):
        run = Subject("model", run_settings={"data": {"val_files": files}})
        assert list(map(str, run.validation_files())) == expected
    with pytest.raises(GrpoError, match="--data"):
        Subject("model").validation_files()


def test_two_files_after_one_option_are_refused():
    with pytest.raises(GrpoError, match="its own --data"):
        EvalSettings(files=(), n=1, overrides=(__file__,))
