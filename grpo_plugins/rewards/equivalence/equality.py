"""Whether two values, or two relations, are equal, however they are written."""

import re
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

import sympy

from grpo_plugins.rewards.equivalence.algebra import constant_ratio, same_formula
from grpo_plugins.rewards.equivalence.asked import Question
from grpo_plugins.rewards.equivalence.forms import Relation
from grpo_plugins.rewards.equivalence.renaming import renamings
from grpo_plugins.rewards.equivalence.spelling import compact
from grpo_plugins.rewards.equivalence.values import Value

_DECIMAL = re.compile(r"-?(\d*\.\d+)(?:[eE][-+]?\d+| ?\\cdot ?10 ?\^\{[-+]?\d+\})?")
_EXACT_DENOMINATORS = (1, 2, 4, 5, 8, 16)
_SAME_WORD = {"yes": "true", "no": "false"}


def same_relation(reference: Relation, answer: Relation, question: Question) -> bool:
    if reference.sign != answer.sign:
        return False
    expected, given = _left_minus_right(reference), _left_minus_right(answer)
    if expected is None or given is None or expected.is_number or given.is_number:
        return same_value(reference.left, answer.left, question) and same_value(reference.right, answer.right, question)
    tolerance = max(side.tolerance for side in (reference.left, reference.right, answer.left, answer.right))
    ratios = (constant_ratio(expected, each, 10 * tolerance) for each in [given, *renamings(expected, given, question)])
    return any(ratio is not None and (reference.sign in ("=", r"\ne") or ratio.is_positive) for ratio in ratios)


def _left_minus_right(relation: Relation) -> sympy.Expr | None:
    left, right = relation.left.formula, relation.right.formula
    return None if left is None or right is None else left - right


def same_value(reference: Value, answer: Value, question: Question) -> bool:
    units_agree = reference.unit.agrees_with(answer.unit)
    if reference.formula is None or answer.formula is None:
        return units_agree and _as_text(reference) == _as_text(answer)
    if units_agree and _same_number(reference, answer, question):
        return True
    if not units_agree and reference.unit.measures | answer.unit.measures != {"°", "rad"}:
        return False
    converted = _without_unit(reference, answer), _without_unit(answer, reference)
    return converted != (reference, answer) and _same_number(*converted, question)


def _same_number(reference: Value, answer: Value, question: Question) -> bool:
    expected, given = reference.formula, answer.formula
    assert expected is not None and given is not None
    if expected.is_Integer and not reference.tolerance:
        return same_formula(expected, given)  # A whole number is never rounded: 1.234568e8 is not 123456789.
    tolerance = max(reference.tolerance, answer.tolerance)
    if same_formula(expected, given, tolerance) or _was_rounded_from(reference, answer, question):
        return True
    if any(same_formula(expected, renamed, tolerance) for renamed in renamings(expected, given, question)):
        return True
    if bool(reference.tolerance) == bool(answer.tolerance):
        return False
    # One is exact, and the other's digits may be cut off instead of rounded, as in 0.666666.
    raised = expected * (1 + reference.tolerance), given * (1 + answer.tolerance)
    return same_formula(*raised, (reference.tolerance + answer.tolerance) * Fraction(99, 100))


def _was_rounded_from(reference: Value, answer: Value, question: Question) -> bool:
    """Whether a reference such as 0.4286 is the answer, rounded. One such as 0.25 or 1.375 is taken as exact."""
    assert reference.formula is not None and answer.formula is not None
    if not (decimal := _DECIMAL.fullmatch(reference.text)) or not answer.formula.is_number:
        return False
    digits, places = int(decimal[1].replace(".", "")), len(decimal[1].partition(".")[2])
    own_digits = [int(number.replace(".", "")) for number in re.findall(r"\d*\.\d+", answer.text)]
    if own_digits and max(own_digits) < 5 * digits:
        return False  # It has no more digits than the reference, so it must have the same.
    is_long = digits >= 1000 and places > 1 if own_digits else digits >= 100
    looks_rounded = is_long and Fraction(Decimal(decimal[1])).denominator not in _EXACT_DENOMINATORS
    if not digits or not (looks_rounded or question.asks_for("rounding")):
        return False
    return bool(abs(reference.formula - answer.formula).evalf(30) < abs(reference.formula) / (2 * digits))


def _without_unit(value: Value, other: Value) -> Value:
    """Convert a unit that the other value lacks: 35% is also 0.35, and 90° is also pi/2."""
    assert value.formula is not None and other.formula is not None
    own = value.unit.measures - other.unit.measures
    if "%" in own:
        return replace(value, formula=value.formula / 100)
    if "°" in own and other.formula.has(sympy.pi):
        return replace(value, formula=value.formula * sympy.pi / 180)
    return value


def _as_text(value: Value) -> str:
    """Return a value as text to compare. Letter case and punctuation count only in a formula."""
    text = value.text
    if not re.search(r"[\\^_=+\d]", text):
        text = re.sub(r"^«(?:an?|the)» |[.'\"()]", "", text.casefold())
    return _SAME_WORD.get(compact(text), compact(text))
