"""Rows of our own, in the layouts of published data sets."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo_plugins.data import records as limits
from grpo_plugins.data.instructions import other_format_asked, without_format_instructions
from grpo_plugins.data.prepare import prepare_dataset
from grpo_plugins.data.settings import MATH_INSTRUCTION, AnswerIs, PrepareSettings, Task
from grpo_plugins.errors import DataError
from grpo_plugins.rewards.scores import constraint_score, math_score

QUESTION = "Let $x = 6$.\nFind $2x + 1$."
DAPO = (
    "Solve the following math problem step by step. The last line of your response should be of the form Answer: "
    "$Answer (without quotes) where $Answer is the answer to the problem.\n\n{}\n\n"
    'Remember to put your answer on its own line after "Answer:".'
)
PROMPT = [{"role": "user", "content": f"{QUESTION}\n\n{MATH_INSTRUCTION}"}]


def user(content):
    return [{"content": content, "role": "user"}]


def verl_row(content, truth="13", **columns):
    return {"prompt": user(content), "reward_model": {"ground_truth": truth, "style": "rule"}, **columns}


def as_parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def saved(rows, name):
    """The CSV is what pandas writes after reading parquet, so its lists are NumPy's."""
    if name == "in.csv":
        return pq.read_table(pa.BufferReader(as_parquet(rows))).to_pandas().to_csv()
    return as_parquet(rows) if name == "in.parquet" else rows


def truth(row):
    return row["reward_model"]["ground_truth"]


MATH_LAYOUTS = {
    "DAPO-Math-17k": verl_row(DAPO.format(QUESTION), ability="MATH", extra_info={"index": "9a9b"}),
    "verl's GSM8K": verl_row(f'{QUESTION} Let\'s think step by step and output the final answer after "####".'),
    "verl's MATH": verl_row(rf"{QUESTION} Let's think step by step and output the final answer within \boxed{{}}."),
    "verl with its raw columns": verl_row(QUESTION, question="Raw", answer="A long solution", context="Unused"),
    "OlympiadBench": {"context": None, "question": QUESTION, "solution": ["Add."], "final_answer": ["$13$"]},
    "AIME": {"problem": QUESTION, "question": QUESTION, "solution": r"\boxed{2}, \boxed{13}", "answer": "13"},
    "Minerva": {"problem": QUESTION, "solution": r"\[y=\boxed{13} \mathrm{~cm}\]", "type": "Astronomy"},
    "DeepScaleR": {"problem": QUESTION, "answer": "13", "solution": ""},
    "NuminaMath-CoT": {"problem": QUESTION, "solution": r"$\boxed{13}$", "messages": user("Other")},
    "messages": {"messages": [*user(QUESTION), {"content": "13", "role": "assistant"}], "ground_truth": "13"},
    "ShareGPT": {"conversations": [{"from": "human", "value": QUESTION}], "answer": 13},
    "content in parts": {"prompt": user([{"type": "text", "text": QUESTION}]), "answer": "13"},
}


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet", "in.csv"])
@pytest.mark.parametrize("layout", MATH_LAYOUTS)
def test_a_math_layout(prepare, layout, name):
    content = saved([MATH_LAYOUTS[layout]], name)
    if (layout, name) == ("content in parts", "in.csv"):
        with pytest.raises(DataError, match="looks like a list of messages"):
            prepare(content, name)
        return
    (row,), _ = prepare(content, name)
    assert (row["prompt"], truth(row), row["extra_info"]["question"]) == (PROMPT, "13", QUESTION)


def test_dapo_goes_from_the_raw_file_to_a_right_reward(prepare, tmp_path):
    raw = [verl_row(DAPO.format(f"Double {n}."), str(2 * n), data_source="math_dapo") for n in range(5)] * 100
    rows, report = prepare(as_parquet(raw), "in.parquet")
    assert [row["prompt"][0]["content"] for row in rows] == [f"Double {n}.\n\n{MATH_INSTRUCTION}" for n in range(5)]
    assert [math_score(row["data_source"], r"So \boxed{4}.", truth(row))["score"] for row in rows] == [0, 0, 1, 0, 0]
    assert {row["data_source"] for row in rows} == {"math_dapo"}
    assert "left out (--keep-repeats keeps them): 495" in report
    assert "format were replaced" in report
    assert prepare((tmp_path / "train.parquet").read_bytes(), "in.parquet")[0] == rows
    assert len(prepare(as_parquet(raw), "in.parquet", keep_repeats=True)[0]) == 500


@pytest.mark.parametrize(
    "template",
    [
        DAPO,
        DAPO.replace('"Answer:".', r'"Answer:", and you do not need to use a \boxed command.'),
        "{} Put the final answer after ####.",
        "{}\nEnd your response with 'The answer is X'.",
        "Give your final answer in the format:\nAnswer: <number>\n\n{}",
        "{} Write the result after ####, e.g. #### 42.",
        "{}\n\nThink step by step. Put the answer inside <answer> </answer> tags.",
        '{} Finish your response with "Final Answer: X".',
    ],
)
@pytest.mark.parametrize(
    "question", [QUESTION, "Find the area of $ABC$", "Solve\n\\[\nx = 1.\n\\]", "Sum it.\n\nGive your answer in cm."]
)
def test_an_instruction_for_another_format_is_found_and_taken_out(template, question):
    assert other_format_asked(user(template.format(question)))
    assert not other_format_asked(user(template.format(question)) + user(MATH_INSTRUCTION))
    assert without_format_instructions(template.format(question)) == question


@pytest.mark.parametrize(
    "question",
    [
        "Question: What is 2 + 2?\nAnswer:",
        "#### Write the answer\nWhat is 2 + 2?",
        r"Put a digit in the \boxed{} to make 3 + \boxed{} = 5.",
        r"Give your answer as a reduced fraction in \boxed{}.",
        "If the answer is 5 when we put x = 2, what is it for x = 3?",
        r"Part 0: Solution: we must have \boxed{7}. Final answer: The final answer is 7. Part 1: Double it.",
    ],
)
def test_a_problems_own_words_stay(question):
    assert not other_format_asked(user(question))
    assert without_format_instructions(question) == question


def test_an_instruction_that_is_mixed_with_the_problem_must_be_named(prepare):
    record = {"question": "Add 6 and 7 and put the answer after ####", "answer": 13}
    with pytest.raises(DataError, match="--remove-text"):
        prepare([record])
    (row,), _ = prepare([record], removed_texts=("and put the answer after ####",))
    assert row["extra_info"]["question"] == "Add 6 and 7"
    with pytest.raises(DataError, match="'typo' is in no prompt"):
        prepare([record], removed_texts=("typo",), instruction="")
    assert prepare([record], instruction="")[0][0]["prompt"] == user(record["question"])


def test_earlier_messages_stay_but_for_their_format_instructions(prepare):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    system = {"role": "system", "content": "Be kind. Put the answer after ####."}
    record = {"messages": [system, *turns, *user(QUESTION)], "answer": 13}
    assert prepare([record])[0][0]["prompt"] == [{"role": "system", "content": "Be kind."}, *turns, *PROMPT]
    assert prepare([record], system_prompt="Mine")[0][0]["prompt"][:2] == [{**system, "content": "Mine"}, turns[0]]


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
@pytest.mark.parametrize(
    ("columns", "answer_is"),
    [
        ({"options": ["12", "13", "None"], "answer": "B"}, None),
        ({"options": ["A)12", "B)13", "C)None"], "answer": "(b)"}, None),
        ({"choices": ["12", "13", "None"], "answer": "13"}, None),
        ({"choices": ["12", "13", "None"], "answer": 1}, AnswerIs.index_from_0),
        ({"choices": ["12", "13", "None"], "answer": 2}, AnswerIs.index_from_1),
        ({"options": {"a": "12", "b": "13", "c": "None"}, "answer": "B. 13"}, None),
        ({"A": 12, "B": 13, "C": "None", "D": "", "answer": "B"}, None),
    ],
)
def test_options_are_in_the_prompt(prepare, name, columns, answer_is):
    (row,), _ = prepare(saved([{"question": QUESTION, **columns}], name), name, answer_is=answer_is)
    assert row["prompt"][0]["content"].startswith(f"{QUESTION}\n\nA. 12\nB. 13\nC. None\nThe answer is the letter")
    assert (truth(row), row["extra_info"]["question"]) == ("B", QUESTION)


def test_a_context_is_in_the_prompt(prepare):
    record = {"Body": "Let $x = 6$.", "Question": "Find $2x + 1$.", "Answer": 13, "a": 1, "b": 2}
    assert prepare([record])[0][0]["prompt"] == user(f"Let $x = 6$.\n\nFind $2x + 1$.\n\n{MATH_INSTRUCTION}")
    assert prepare([record], context_column="")[0][0]["extra_info"]["question"] == "Find $2x + 1$."


def test_a_nested_column_can_be_named(prepare):
    record = verl_row("Other", "0", extra_info={"question": QUESTION, "answer": "#### 13"})
    (row,), _ = prepare(
        as_parquet([record]), "in.parquet", prompt_column="extra_info.question", answer_column="extra_info.answer"
    )
    assert (row["prompt"], truth(row)) == (PROMPT, "13")


def test_words_that_stand_in_for_an_answer_are_counted(prepare):
    answers = ["proof", "notfound", "NaN", "N/A", "None", "null", "Not found.", "-", None, "Na"]
    rows, report = prepare([{"problem": "Q", "answer": answer} for answer in answers], skip_bad_rows=True)
    assert list(map(truth, rows)) == ["Na"]
    assert "Unusable rows, left out: 9" in report


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet", "in.csv"])
def test_constraints_in_a_ground_truth(prepare, tmp_path, name):
    ids, kwargs = ["punctuation:no_comma", "keywords:existence"], [None, {"keywords": ["boats"]}]
    record = {
        "messages": user("Describe a harbour town. Use no commas. Mention boats."),
        "ground_truth": str([{"instruction_id": ids, "kwargs": kwargs}]),
        "constraint": "Use no commas.\tMention boats.",
    }
    (row,), _ = prepare(saved([record], name), name, Task.constraints)
    assert row["extra_info"]["question"] == "Describe a harbour town."
    assert constraint_score("any", "Gulls, boats.", truth(row))["score"] == 0.5
    assert prepare((tmp_path / "train.parquet").read_bytes(), "in.parquet", Task.constraints)[0] == [row]


@pytest.fixture
def from_folder(tmp_path, monkeypatch):
    """`datasets` reads a folder as it does a Hub repository."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()

    def run(**options):
        settings = PrepareSettings(task=Task.math, val_fraction=0, **options)
        prepare_dataset(str(tmp_path / "set"), tmp_path / "out.parquet", settings, force=True)
        return list(map(truth, pq.read_table(tmp_path / "out.parquet").to_pylist()))

    return run


def test_a_hub_csv_keeps_its_digits_and_can_be_sliced(from_folder, tmp_path):
    (tmp_path / "set/train.csv").write_text("question,answer\nA,007\nB,2.50\nC,3\nD,4\n")
    (tmp_path / "set/test.csv").write_text("question,answer\nE,5\n")
    assert from_folder() == ["007", "2.50", "3", "4"]
    assert from_folder(split="train[:2]") == ["007", "2.50"]
    assert from_folder(split="train[-25%:]+test") == ["4", "5"]
    with pytest.raises(DataError, match="Did you mean test"):
        from_folder(split="tset")


def test_unused_columns_do_not_count_against_the_limit(from_folder, prepare, tmp_path, monkeypatch):
    content = as_parquet([{"problem": "Q", "answer": "1", "generations": ["long " * 2000]}])
    (tmp_path / "set/test.parquet").write_bytes(content)
    declared = {"dataset_info": {"splits": [{"name": "test", "num_bytes": 5 * 10**9, "num_examples": 1}]}}
    (tmp_path / "set/README.md").write_text(f"---\n{json.dumps(declared)}\n---\n")
    monkeypatch.setattr(limits, "MAX_BYTES", 5000)
    assert from_folder() == ["1"]
    assert len(prepare(content, "in.parquet")[0]) == 1
    monkeypatch.setattr(limits, "MAX_ROWS", 0)
    with pytest.raises(DataError, match="past the limit"):
        from_folder()


def test_a_folder_from_save_to_disk(from_folder, tmp_path):
    datasets.Dataset.from_pandas(pd.DataFrame({"question": ["Q", "R"], "answer": [1, 2]})).save_to_disk(
        tmp_path / "set"
    )
    assert from_folder(split="train[1:]") == ["2"]
