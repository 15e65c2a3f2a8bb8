"""Rows of our own in the layouts of published benchmarks, from the file to the reward."""

import json

import pandas as pd
import pytest

from grpo_plugins.data.instructions import without_format_instructions
from grpo_plugins.errors import DataError
from grpo_plugins.evaluation.problems import read_problems, task_of
from grpo_plugins.rewards import math_reward

SMALLEST = "Which is the smallest?\nA. 4  B. -7  C. 0  D. 2"
OPTIONS = {"A": "11", "B": "12", "C": "13", "D": "14"}
# A row, the boxes that are right, and one that is wrong.
LAYOUTS = {
    "AMC": ({"id": 0, "problem": "Q", "question": "Q", "answer": 27.0, "url": "u"}, ["27"], "28"),
    "Omni-MATH": ({"domain": ["a"], "problem": "Q", "solution": "Long.", "answer": r"\frac{1}{2}"}, ["0.5"], "2"),
    "CollegeMath": ({"question_number": "e.1", "question": "Q", "answer": r"$-3 \sqrt{2}$"}, [r"-3\sqrt2"], "3"),
    "TheoremQA, true": ({"Question": "Is it?", "Answer": True, "Picture": None}, [r"\text{True}"], r"\text{False}"),
    "TheoremQA, false": ({"Question": "True or false?", "Answer": False, "Picture": "NONE"}, ["False"], "True"),
    "TheoremQA, list": ({"Question": "Q", "Answer": [1, 4], "Answer_type": "list of integer"}, ["[1, 4]"], "[4, 1]"),
    "TheoremQA, floats": ({"Question": "Q", "Answer": [0.5, -2.0, 3.25]}, ["[0.5, -2, 3.25]"], "[0.5, 2, 3.25]"),
    "Minerva's forms": ({"problem": "Q", "answer": ["2.5 \\times 10^3\n", "2500"]}, ["2500"], "25"),
    "forms that are not equal": ({"problem": "Q", "answer": ["Saturn", "the sixth"]}, ["Saturn", "the sixth"], "Mars"),
    "OlympiadBench, parts": (
        {"question": "Q", "final_answer": ["$1$", "$5$"], "is_multiple_answer": True, "unit": None},
        ["5, 1"],
        "1",
    ),
    "Gaokao, label": ({"passage": None, "question": "Q", "options": OPTIONS, "label": "B", "answer": None}, ["B"], "A"),
    "Gaokao, labels": ({"question": "Q", "options": list(OPTIONS.values()), "label": ["A", "C"]}, ["AC"], "A"),
    "Gaokao, letter and text": ({"question": SMALLEST, "answer": "-7", "choice_answer": "B"}, ["B", "-7"], "A"),
    "Gaokao, labelled text": ({"question": SMALLEST, "answer": "B. -7", "choice_answer": "B"}, ["B", "-7"], "4"),
    "Gaokao, no options": ({"question": "Q", "answer": "(4,0)", "choice_answer": ""}, ["(4, 0)"], "(0, 4)"),
    "TheoremQA, option": ({"Question": "(a) 5; (b) 6; (c) 7. Which?", "Answer": "(c)"}, ["C"], "A"),
    "options in the question": (
        {"question": "9 times 8?\nA) 63\nB) 72\nC) 81\nD) 64", "answer": "B"},
        ["B", "72"],
        "63",
    ),
    "MMLU-STEM": ({"question": "Q", "type": "physics", "choices": ["w", "x", "y", "z"], "answer": 0}, ["A"], "B"),
    "AQuA": ({"question": "Q", "options": ["A)1", "B)2"], "rationale": "So.", "correct": "B"}, ["B"], "A"),
    "MAWPS": ({"input": "Q", "target": 9.0}, ["9"], "8"),
    "CARP": ({"content": "Q", "answer": "9", "steps": "So."}, ["9"], "8"),
    "OpenRLHF": ({"prompt": "Q", "label": "9"}, ["9"], "8"),
    "a label that is no answer": ({"problem": "Q", "answer": "9", "label": "B"}, ["9"], "B"),
    "a label beside a solution": ({"problem": "Q", "solution": r"\boxed{9}", "label": "B"}, ["9"], "B"),
    "layout commands": ({"question": "Q", "answer": "45\\\\\n\\noindent"}, ["45"], "4"),
    "a lost brace": ({"problem": "Q", "answer": r"\frac{3}{2^{10}"}, [r"\frac{3}{1024}"], "3"),
}


def score(row, box):
    return math_reward(rf"\boxed{{{box}}}", row["reward_model"]["ground_truth"], question=row["prompt"][-1]["content"])


def truths(rows):
    return [row["reward_model"]["ground_truth"] for row in rows]


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_prepare_and_eval_read_a_layout_alike(prepare, tmp_path, layout, name):
    record, right, wrong = LAYOUTS[layout]
    (row,), _ = prepare(pd.DataFrame([record]).to_csv() if name == "in.csv" else [record], name)
    assert [score(row, box) for box in [*right, wrong]] == [1] * len(right) + [0]
    (problem,) = read_problems([tmp_path / name], task_of(tmp_path / name))[0].to_pylist()
    assert (problem["prompt"], problem["reward_model"]) == (row["prompt"], row["reward_model"])
    (again,), _ = prepare((tmp_path / "train.parquet").read_bytes(), "in.parquet")
    assert truths([again]) == truths([row])


def test_the_model_is_told_to_answer_true_or_false(prepare):
    rows, _ = prepare("question,answer\nIs it?,TRUE\nTrue or false?,false\n", "in.csv")
    assert ["True or False." in row["prompt"][0]["content"] for row in rows] == [True, False]
    assert truths(rows) == ["True", "False"]


def test_a_list_as_numpy_prints_it(prepare):
    assert truths(prepare("question,answer\nQ,[ 1.  -2.5]\n", "in.csv")[0]) == ["[1, -2.5]"]


@pytest.mark.parametrize(
    ("answers", "letters", "reading"),
    [([2, 0, 3], "CAD", "index-from-0"), ([2, 1, 4], "BAD", "index-from-1"), ([3, 27, 9], "ACB", "text")],
)
def test_the_other_rows_show_what_a_number_beside_options_means(prepare, answers, letters, reading):
    records = [{"question": f"Q{n}", "choices": [3, 9, 27, 81], "answer": answer} for n, answer in enumerate(answers)]
    rows, report = prepare(records)
    assert truths(rows) == list(letters)
    assert f"--answer-is {reading}:" in report
    with pytest.raises(DataError, match="Say which with --answer-is"):
        prepare(records[:1])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"Picture": "images/shape_1.png"}, "picture in the column 'Picture'"),
        ({"images": [{"path": "a"}]}, "picture in the column 'images'"),
        ({"question": "Find x. ![](https://example.com/a)"}, "has a picture"),
        ({"question": r"Find x. \includegraphics[scale=0.5]{a}"}, "has a picture"),
        ({"question": "Find x. /questions/q_8.jpg"}, "has a picture"),
        ({"context": '<img src="a">'}, "has a picture"),
        *(({"answer": answer}, "is cut off") for answer in ["$3 b^{4}-7 b^{2}-$", "2x+", "y =", r"\frac{3}", "(1, 2"]),
        ({"answer": "5\n\\end{enumerate}"}, "is cut off"),
        ({"answer": "2^{10}}"}, "unbalanced braces"),
        ({"answer": r"\\ \quad"}, "only layout"),
        ({"answer": ["2", "-2"]}, "differ"),
        ({"answer": ["x = 1", "y = 1"]}, "differ"),
        ({"answer": None, "label": "algebra"}, "the answer is missing"),
    ],
)
def test_a_row_that_no_response_could_get_right_is_reported(prepare, columns, message):
    records = [{"question": "Q", "answer": 1}, {"question": "Find x.", "answer": 6, **columns}]
    with pytest.raises(DataError, match=f"line 2: .*{message}"):
        prepare(records)
    assert truths(prepare(records, skip_bad_rows=True)[0]) == ["1"]
    if "picture" in message:
        assert truths(prepare(records, ignore_pictures=True)[0]) == ["1", "6"]


def test_what_only_looks_damaged_is_kept(prepare):
    answers = ["0^+", "Na+", "C++", "=", "[0, 1[", "(0, 1]", "a) 5", r"\left[ x \right.", "5!"]
    questions = ["Find 5![x](y).", "See.\n\\includegraphics{a.jpg}\n\\nonessentialimage", "[asy]draw(a);[/asy]"]
    records = [{"question": question, "answer": answer, "image": ""} for question in questions for answer in answers]
    assert truths(prepare(records)[0]) == answers * 3


def test_an_input_is_not_taken_without_its_instruction(prepare):
    with pytest.raises(DataError, match="--prompt-column"):
        prepare(json.dumps({"instruction": "Double it.", "input": "4", "answer": 8}))


@pytest.mark.parametrize(
    "instruction",
    [
        "Your response must end in the format 'Answer: $LETTER' (without quotes), where LETTER is one of ABCD.",
        'Finish your answer with "the answer is (X)" where X is the correct letter choice.',
        "End your response with 'Answer: X', where X is A, B, C or D.",
    ],
)
def test_a_request_for_a_letter_in_another_format_is_taken_out(instruction):
    assert without_format_instructions(f"{instruction}\n\n{SMALLEST}") == SMALLEST
