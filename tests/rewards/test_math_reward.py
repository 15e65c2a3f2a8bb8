import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from grpo_plugins import DataError
from grpo_plugins.hosts.openrlhf.scoring import reward_function
from grpo_plugins.rewards import math_reward
from grpo_plugins.rewards.boxes import last_boxed
from grpo_plugins.rewards.scores import math_score


def table(name):
    lines = (Path(__file__).parent / name).read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


@pytest.mark.parametrize("line", table("answers.txt"))
def test_the_table_of_answers(line):
    reference, mark, answers = re.split(" ([✓✗]) ", line)
    scores = {answer: math_reward(rf"\boxed{{{answer}}}", reference) for answer in answers.split(" ¦ ")}
    assert [answer for answer, score in scores.items() if score != (mark == "✓")] == []


@pytest.mark.parametrize("line", table("questions.txt"))
def test_the_table_of_questions(line):
    question, reference, right, wrong = re.split(" [⇒✓✗] ", line.replace("⏎", "\n"))
    boxes = f"{right} ¦ {wrong}".split(" ¦ ")
    scoring = [box for box in boxes if math_reward(rf"\boxed{{{box}}}", reference, question=question)]
    assert scoring == right.split(" ¦ ")


@pytest.mark.parametrize(
    ("boxed", "answer"),
    [
        ("2", "2"),
        (r"\sqrt{12}", r"2\sqrt{3}"),
        (r"\sqrt{12}", r"$2\sqrt{3}$"),
        ("0.5", r"\frac{1}{2}"),
        (r"\dfrac12", r"\boxed{0.5}"),
        ("1,000", "1000"),
        ("1000", "1,000"),
        (r"\$18.00", "18"),
        (r"18 \text{ dollars}", "18"),
        ("x = 4", "4"),
        ("(x+1)^2", "x^2+2x+1"),
        (r"\{2, 1\}", r"\{1,2\}"),
        (r"(3, \pi/2)", r"\left( 3, \frac{\pi}{2} \right)"),
        ("Maria", r"\text{Maria}"),
        ("\n7\n", "7"),
        ("0", 0),
        ("7", np.int64(7)),
        ("7", 7.0),
        (r"10^{20}", 1e20),
        (r"\frac{1}{100000}", 1e-5),
    ],
)
def test_equal_answers_score_1(boxed, answer):
    assert math_reward(rf"So it is $\boxed{{{boxed}}}$.", answer) == 1.0


@pytest.mark.parametrize(
    ("boxed", "answer"),
    [
        ("3", "2"),
        ("2", r"2\sqrt{3}"),
        (r"2\sqrt{3}", "2"),
        ("-2", "2"),
        ("1, 2, 3", "2"),
        (r"1 \text{ or } 2", "2"),
        ("(2, 1)", "(1, 2)"),
        ("[1, 2)", "(1, 2)"),
        ("?? the final answer is $2$. I hope ??", "2"),
        ("", "2"),
        ("\ud800", "2"),
    ],
)
def test_other_answers_score_0(boxed, answer):
    assert math_reward(rf"So it is $\boxed{{{boxed}}}$.", answer) == 0.0


@pytest.mark.parametrize(
    ("response", "opened", "score"),
    [
        (r"<think>maybe \boxed{5}</think> The answer is 6.", False, 0),
        (r"<think>maybe \boxed{5}, but", False, 0),
        (r"maybe \boxed{5}</think> The answer is 6.", False, 0),
        (r"maybe \boxed{5}, but", True, 0),
        (r"maybe \boxed{6}</think> \boxed{5}", True, 1),
    ],
)
def test_a_box_in_the_reasoning_is_not_the_answer(response, opened, score):
    assert math_reward(response, "5", reasoning_opened=opened) == score


def test_only_the_last_box_counts():
    response = r"The final answer is $\boxed{2}$. I hope so. No: $\boxed{3}$, since the answer is not 4."
    assert [math_reward(response, answer) for answer in "234"] == [0.0, 1.0, 0.0]


@pytest.mark.parametrize("response", ["", "2", "The answer is $2$.", r"\boxed{2", r"\boxed{2} or rather \boxed{3"])
def test_no_finished_box_scores_0(response):
    assert math_reward(response, "2") == 0.0


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (r"\boxed{\frac{1}{2}} and {more}", r"\frac{1}{2}"),
        (r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
        (r"\boxed{a \\{b}}", r"a \\{b}"),
        (r"\boxed{1} \fbox {2}", "2"),
        (r"\boxed{\boxed{2}}", "2"),
        (r"So $\boxed 12$.", "12"),
        (r"\[\boxed\frac12\]", r"\frac12"),
        (r"It is \boxed B.", "B"),
        (r"\boxed{5}, in \boxed as asked", "5"),
        pytest.param(r"\boxed{" * 200_000, None, id="degenerate"),
    ],
)
def test_last_boxed(text, content):
    assert last_boxed(text) == content


@pytest.mark.parametrize("answer", [None, "", " ", math.nan, [], [None], {"a": 1}, r"\noindent"])
def test_an_unusable_reference_is_an_error_even_without_a_box(answer):
    with pytest.raises(DataError, match="reference answer"):
        math_reward("no box", answer)


@pytest.mark.parametrize("time_limit", [0, -1, math.inf, math.nan])
def test_the_time_limit_cannot_be_switched_off(time_limit):
    with pytest.raises(DataError, match="time_limit"):
        math_reward(r"\boxed{2}", "2", time_limit=time_limit)


def test_a_response_must_be_text():
    with pytest.raises(DataError, match="response"):
        math_reward(None, "2")


@pytest.mark.parametrize(
    "template",
    ["%s", r"\text{%s}", r"\variable{%s}", r"f(%s)", r"\gcd(\text{%s}, 2)", r"\begin{pmatrix}\text{%s}\end{pmatrix}"],
)
def test_python_in_an_answer_is_not_run(template, tmp_path):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w').write('x')"
    assert math_reward(rf"\boxed{{{template % code}}}", "1") == 0.0
    assert not marker.exists()


def test_sympy_in_a_worker_evaluates_no_code():
    script = """
import pytest, sympy
from grpo_plugins.rewards.math_worker import _keep_code_from_eval
assert sympy.sympify("len('ab')") == 2
_keep_code_from_eval()
assert sympy.sympify("1.5E+3") == 1500.0
assert sympy.nsimplify(2**0.5) == sympy.sqrt(2)
with pytest.raises(sympy.SympifyError):
    sympy.sympify("len('ab')")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_question_reaches_the_reward_from_verls_row_and_from_openrlhfs_prompt():
    question, reference = r"Simplify $\sqrt{98}$.", r"7\sqrt{2}"
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    for response, score in [(r"\boxed{\sqrt{98}}", 0), (r"\boxed{\sqrt2 \cdot 7}", 1)]:
        assert math_score("", response, reference, {"index": 0, "question": question})["score"] == score
        assert reward_function("math")([prompt + response], [prompt], [reference])["rewards"] == score
