"""`prepare` for the code reward, the judge and a third party's reward. The rows are ours, in published layouts."""

import json

import pytest
from support.plugins import registry_with

from grpo_plugins import DataError, GrpoError, declare
from grpo_plugins.core.registry import installed
from grpo_plugins.rewards import code_reward

MBPP = {
    "text": "Write a function to halve a number.",
    "code": "def halve(n): return n / 2",
    "test_setup_code": "box = Box(8)\r\nbox.size = 6",
    "test_list": ["assert halve(74) == 37", "assert halve(0) == 0 ", "assert halve(box.size) == 3"],
    "challenge_test_list": [],
}
SANITIZED = {
    "prompt": "Halve it.",
    "test_imports": ["from math import isclose"],
    "test_list": ["assert isclose(halve(74), 37)", "assert isclose(halve(0), 0)"],
}
HUMANEVAL = {
    "prompt": '\n\ndef double(n):\n    return 2 * n\n\n\ndef halve(n: int):\n    """Undoes double."""\n',
    "entry_point": "halve",
    "test": "METADATA = {}\ndef check(candidate):\n    assert True\n    assert candidate(double(37)) == 37\n"
    "    assert candidate(0) == 0\n",
}
LOOP = HUMANEVAL | {"test": "def check(candidate):\n    for n in range(3):\n        assert candidate(2 * n) == n\n"}
APPS = {"question": "Halve it.", "input_output": json.dumps({"inputs": ["74\n", ["0"]], "outputs": ["37\n", ["0"]]})}
CALLS = {"fn_name": "split", "inputs": [[{"1": 74}], [{"1": 0}]], "outputs": [[[37, 37]], [[0, 0]]]}
METHOD = {
    "question": "Halve it.",
    "starter_code": "class Solution:\n    def halve(self, n: int) -> int:\n        ",
    "input_output": json.dumps({"fn_name": "halve", "inputs": [[74], [0]], "outputs": [37, 0]}),
}
VERL = {"prompt": [{"role": "user", "content": "Split it."}], "reward_model": {"ground_truth": json.dumps(CALLS)}}
PROGRAM = """```python
def halve(n): return RESULT
def double(n): return 2 * RESULT
def split(sizes): return halve(sizes[1]), halve(sizes[1])
class Box:
    def __init__(self, size): self.size = size
class Solution:
    def halve(self, n): return halve(n)
if __name__ == "__main__": print(halve(int(input())))
```"""


@pytest.mark.parametrize(
    ("record", "shown", "share_of_a_constant"),
    [
        (MBPP, "called like this: `halve(74)`, `Box(8)`", 1 / 3),
        (SANITIZED, "called like this: `halve(74)`", 1 / 2),
        (HUMANEVAL, "```python\ndef double", 1 / 2),
        (LOOP, "Complete this code", 0),
        (APPS, "Halve it.\n\nWrite the complete", 1 / 2),
        (METHOD, "```python\nclass Solution", 1 / 2),
        (VERL, "`split({1: 74})`", 1 / 2),
        ({"question": "Write halve(n).", "tests": "assert halve(74) == 37\nassert not halve(0)"}, ").\n\nWrite", 1 / 2),
    ],
)
def test_each_layout_of_code_gives_tests_that_tell_right_from_wrong(prepare, record, shown, share_of_a_constant):
    [row], _ = prepare([record], task="code")
    prompt, tests = row["prompt"][0]["content"], row["reward_model"]["ground_truth"]
    assert shown in prompt and "37" not in prompt and row["data_source"] == "code"
    assert code_reward(PROGRAM.replace("RESULT", "n // 2"), tests) == 1
    assert code_reward(PROGRAM.replace("RESULT", "0"), tests) == pytest.approx(share_of_a_constant)
    assert prepare([row], task="code")[0][0]["prompt"] == row["prompt"]


def test_a_row_with_no_usable_test_is_left_out(prepare):
    cells = ["", '{"inputs": [], "outputs": []}', '{"inputs": ["1"], "outputs": []}', '["assert ("]', "print(1)"]
    records = [APPS, *(APPS | {"input_output": cell} for cell in cells)]
    with pytest.raises(DataError, match="there are no tests"):
        prepare(records, task="code")
    assert len(prepare(records, task="code", skip_bad_rows=True)[0]) == 1


def test_a_judges_rows_need_only_a_question(prepare):
    [row], _ = prepare([{"prompt": "Write a poem."}], task="judge")
    assert (row["prompt"][0]["content"], row["reward_model"]["ground_truth"]) == ("Write a poem.", "")
    assert row["extra_info"] == {"index": 0, "question": "Write a poem."}
    rows, _ = prepare("Question,Reference,Rubric\nWhy?,Gravity.,Names the moon.\nHow?,,\n", "in.csv", task="judge")
    assert [(r["reward_model"]["ground_truth"], r["extra_info"]["rubric"]) for r in rows] == [
        ("Gravity.", "Names the moon."),
        ("", None),
    ]


def test_a_third_partys_traits_say_how_to_read_its_rows(prepare, monkeypatch):
    @declare(columns="level", reference_columns="moves", instruction=lambda options: f"Use {options['most']} moves.")
    def puzzle(response, reference, sample, *, solver: str, most: int = 3):
        return 0

    monkeypatch.setattr(installed(), "_plugins", registry_with(rewards=[puzzle])._plugins)
    [row], _ = prepare([{"question": "Solve.", "moves": ["up", 2], "level": 4}], task="puzzle")
    assert row["prompt"][0]["content"] == "Solve.\n\nUse 3 moves."
    assert (row["reward_model"]["ground_truth"], row["extra_info"]["level"]) == ('["up", 2]', 4)
    with pytest.raises(DataError, match="There is no reference"):
        prepare([{"question": "Solve.", "moves": "", "level": 4}], task="puzzle")
    with pytest.raises(GrpoError, match="Did you mean puzzle"):
        prepare([{"question": "Solve."}], task="puzle")


def test_kept_columns_have_the_same_values_from_any_format(prepare):
    records = [
        {"question": "One?", "answer": "1", "level": 3, "id": "007", "tags": ["a"]},
        {"question": "One?", "answer": "1", "level": 0.5, "id": "8", "tags": None},
    ]
    table = "question,answer,Level,id,tags\nOne?,1,3,007,['a']\nOne?,1,0.5,8,\n"
    kept = ("level", "id", "tags")
    for content, name in ((records, "in.jsonl"), (table, "in.csv")):
        rows, _ = prepare(content, name, kept_columns=kept)
        assert [[row["extra_info"][key] for key in kept] for row in rows] == [[3, "007", ["a"]], [0.5, "8", None]]
    mixed = [records[0], records[1] | {"level": "hard"}]
    for column, message in (("levle", "No column is called levle"), ("index", "already has"), ("level", "one type")):
        with pytest.raises(GrpoError, match=message):
            prepare(mixed, kept_columns=(column,))
