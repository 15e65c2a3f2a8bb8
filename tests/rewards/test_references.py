import numpy as np
import pytest

from grpo_plugins.rewards import math_reward
from grpo_plugins.rewards.references import stored_reference, why_unanswerable


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (True, [r"\text{True}", "true"], [r"\text{False}", "1"]),
        (np.False_, ["False"], ["True"]),
        ([1, 4], ["[1, 4]", "(1,4)", "1, 4"], ["[1, 5]", "[4, 1]", "4, 1", "1"]),
        (np.array([0.5, 2, 3]), [r"[\frac12, 2, 3]"], ["[2, 0.5, 3]"]),
        (["2.5 \\times 10^3\n", r"\text{far}"], ["2500", "far"], ["25", r"2500, \text{far}"]),
        ("45\\\\\n\\noindent", ["45"], ["4"]),
        (r"\frac{3}{2^{10}", [r"\frac{3}{1024}"], ["3"]),
    ],
)
def test_a_reference_is_judged_alike_as_it_is_and_as_stored(reference, right, wrong):
    assert why_unanswerable(reference) is None
    for form in (reference, stored_reference(reference)):
        assert [box for box in right + wrong if math_reward(rf"\boxed{{{box}}}", form)] == right


@pytest.mark.parametrize("reference", [None, " ", r"\noindent", r"$\text{}$", r"\\ .", "3}+{4", '{"any_of": [', []])
def test_a_reference_that_no_response_matches_has_a_reason(reference):
    assert "reference answer" in why_unanswerable(reference)
