import json
import subprocess
import sys

import pytest

from grpo_plugins import DataError
from grpo_plugins.rewards.scores import constraint_score, math_score
from grpo_plugins.rewards.verified import parse_constraints

IDS = ["punctuation:no_comma", "keywords:existence"]
KWARGS = [{}, {"keywords": ["cat"]}]
GROUND_TRUTH = json.dumps({"instruction_id_list": IDS, "kwargs": KWARGS})


def run_python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


@pytest.mark.parametrize(("response", "score"), [(r"\boxed{0.5}", 1.0), (r"\boxed{2}", 0.0)])
def test_math_score(response, score):
    result = math_score(data_source="any", solution_str=response, ground_truth="1/2", extra_info={}, other=None)
    assert result == {"score": score, "acc": score}


@pytest.mark.parametrize(("response", "score", "acc"), [("a cat", 1.0, 1.0), ("a, cat", 0.5, 0.0), ("", 0.0, 0.0)])
def test_constraint_score(response, score, acc):
    result = constraint_score(data_source="any", solution_str=response, ground_truth=GROUND_TRUTH, other=None)
    assert result == {"score": score, "acc": acc, "n_constraints": 2}


def test_parse_constraints():
    assert parse_constraints(GROUND_TRUTH) == (IDS, KWARGS)


@pytest.mark.parametrize("ground_truth", [None, "", "42", "[]", '{"kwargs": []}'])
def test_other_ground_truth_is_refused(ground_truth):
    with pytest.raises(DataError, match="must be the JSON text"):
        parse_constraints(ground_truth)


def test_parsing_validates():
    with pytest.raises(DataError, match="Unknown constraint id"):
        parse_constraints(GROUND_TRUTH.replace("no_comma", "no_colon"))


def test_importing_is_light():
    script = """
import sys, grpo_plugins.rewards.scores
print({"torch", "verl", "sympy", "math_verify", "py3langid"} & set(sys.modules))
"""
    assert run_python(script).stdout == "set()\n"


@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [
        ("math_verify", "math_reward('no box', '2')", "math"),
        ("py3langid", "validate_constraints(['change_case:english_capital'], [{}])", "constraints"),
    ],
)
def test_a_missing_extra_is_named(module, call, extra):
    result = run_python(f"import sys; sys.modules['{module}'] = None; from grpo_plugins.rewards import *; {call}")
    assert "GrpoError" in result.stderr
    assert f"pip install 'grpo-plugins[{extra}]'" in result.stderr


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        (r"Perhaps \boxed{4}, but", "", 0),
        (r"Perhaps \boxed{4}. No.", "No.", 0),
        (r"\boxed{4}", "Answer: 4", 1),  # a caller has rewritten the response
    ],
)
def test_the_hosts_reading_of_the_tokens_decides(response, answer, score):
    assert math_score("any", response, "4", {"after_reasoning": answer})["score"] == score
