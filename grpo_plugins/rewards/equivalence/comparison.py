"""Whether an answer says what the reference says, and nothing more."""

import re
from dataclasses import replace
from fractions import Fraction
from math import gcd

import sympy

from grpo_plugins.rewards.equivalence.algebra import constant_ratio, same_formula
from grpo_plugins.rewards.equivalence.forms import Answer, Matrix, Named, Ordered, Relation, Restated, Several
from grpo_plugins.rewards.equivalence.spelling import tidy, unmarked
from grpo_plugins.rewards.equivalence.structure import read_answer
from grpo_plugins.rewards.equivalence.values import THOUSANDS, Value

# (B), B. or B) and whatever follows. A second letter or an "or" there makes it a hedge.
_CHOICE = re.compile(
    r"(?:(?i:«(?:option|choice|answer)»):? ?)?"
    r"(?:\( ?«?([A-J])»? ?\)[.:]?|«?([A-J])»?(?:[.:)]|$| (?=\(\d+\)$))|«([A-E])» (?=[-\d]))(.*)"
)
_ANOTHER_CHOICE = re.compile(r"(?<![a-zA-Z°])[A-HJ](?![a-zA-Z])|\([a-eI]\)|^ ?[a-e]$|(?i:\bor\b)|^ ?[,/]")


def equivalent(boxed: str, reference: str, question: str = "") -> bool:
    answer, reference = tidy(boxed), tidy(reference)
    if not answer:
        return False
    if _compact(answer) == _compact(reference) or _same_text(reference, answer):
        return True
    # 30,150 may be two numbers, and 2e-1 may hold Euler's number, if the other answer leaves no doubt of it.
    spaced_reference, spaced_answer = _spaced(reference), _spaced(answer)
    return (spaced_reference == reference) != (spaced_answer == answer) and _same_text(spaced_reference, spaced_answer)


def _spaced(text: str) -> str:
    text = re.sub(THOUSANDS, lambda number: number[0] if ",0" in number[0] else number[0].replace(",", ", "), text)
    return re.sub(r"(?<![\d.])(\d+e)([-+][1-9]\d*)", r"\1 \2", text)


def _same_text(reference: str, answer: str) -> bool:
    expected_letter, expected = _split_choice(reference)
    if expected_letter and re.fullmatch(r"\(?«?[a-e]»?\)?", answer):
        answer = answer.upper()
    letter, given = _split_choice(answer)
    if expected_letter and letter and (letter != expected_letter or not expected or not given):
        return letter == expected_letter
    return _same(read_answer(expected or reference), read_answer(given or answer))


def _split_choice(text: str) -> tuple[str, str]:
    """The letter of a multiple-choice answer such as "(B) 48", and what follows it."""
    choice = _CHOICE.fullmatch(text)
    if not choice or _ANOTHER_CHOICE.search(unmarked(choice[4])):
        return "", text
    return choice[1] or choice[2] or choice[3], choice[4].strip()


def _same(reference: Answer, answer: Answer) -> bool:
    match reference, answer:
        case Value(), Value():
            return _same_value(reference, answer)
        case Restated(forms), _:
            return any(_same(form, answer) for form in forms)
        case _, Restated(forms):
            return any(_same(reference, form) for form in forms)
        case Named(name, value, equation), Named(other_name, other_value, other_equation):
            if _same_name(name, other_name):
                return _same(value, other_value)
            return bool(equation and other_equation and _same(equation, other_equation))
        case Named(equation=equation), Relation():
            return equation is not None and _same(equation, answer)
        case Relation(), Named(equation=equation):
            return equation is not None and _same(reference, equation)
        case Relation(), Relation():
            return _same_relation(reference, answer)
        case Several([only]), _ if not isinstance(answer, Several | Named):
            return _same(only, answer)
        case Named(value=value), _:
            return _same(value, answer)
        case _, Named(value=value):
            return _same(reference, value)
        case Several(), Several():
            if _names_unknowns(reference) != _names_unknowns(answer) and not (reference.is_set or answer.is_set):
                return _same_in_order(_coordinates(reference), _coordinates(answer))
            return _same_in_any_order(reference.parts, answer.parts)
        case _, Several([only]):
            return _same(reference, only)
        case Value(), Several(parts):  # 5/2 or 2.5
            return bool(parts) and all(isinstance(part, Value) and _same_value(reference, part) for part in parts)
        case Ordered(), Ordered():
            return reference.kind == answer.kind and _same_in_order(reference.parts, answer.parts)
        case Matrix(), Matrix():
            return reference.columns == answer.columns and _same_in_order(reference.parts, answer.parts)
        case Ordered(":"), Value():
            return (fraction := _as_fraction(reference)) is not None and _same_value(fraction, answer)
        case Value(), Ordered(":"):
            return (fraction := _as_fraction(answer)) is not None and _same_value(reference, fraction)
    return _same_in_order(_coordinates(reference), _coordinates(answer))


def _same_name(name: str, other: str) -> bool:
    """Two different variables are two different claims, but x_1 may stand for x, and a word or f(x) for any."""
    if name == other:
        return True
    if "_" in name and "_" in other:
        return False
    stems = [re.split(r"[_(]", each)[0] for each in (name, other)]
    return stems[0] == stems[1] or any(re.fullmatch("[A-Za-z][a-z]{2,}", stem) for stem in stems) or {*stems} == {*"fy"}


def _same_in_order(expected: list[Answer], given: list[Answer]) -> bool:
    return len(expected) == len(given) > 0 and all(map(_same, expected, given))


def _same_in_any_order(expected: list[Answer], given: list[Answer]) -> bool:
    if len(expected) != len(given):
        return False
    unmatched = list(given)
    for part in expected:
        match = next((other for other in unmatched if _same(part, other)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return True


def _names_unknowns(answer: Several) -> bool:
    """Whether it is like x = 1, y = 2, where the order matters, and not like x_1 = 1, x_2 = 2."""
    return len({part.name.partition("_")[0] for part in answer.parts if isinstance(part, Named)}) > 1


def _coordinates(answer: Answer) -> list[Answer]:
    """The parts of whatever can be read as a point or a vector; otherwise none."""
    match answer:
        case Ordered("()", parts, is_range=False):
            return parts
        case Matrix(columns, parts) if columns in (1, len(parts)):
            return parts
        case Several(parts, is_set=False):
            names = [part.name if isinstance(part, Named) else "" for part in parts]
            if set(names) <= set("xyz") or set(names) <= set("abcd"):
                return [part for _, part in sorted(zip(names, parts, strict=True), key=lambda pair: pair[0])]
            return parts
    return []


def _as_fraction(ratio: Ordered) -> Value | None:
    """Only in lowest terms, since 4:30 may be a time."""
    match ratio.parts:
        case [Value(formula=above) as first, Value(formula=below)] if above is not None and below is not None:
            if not (above.is_Integer and below.is_Integer and gcd(int(above), int(below)) > 1):
                return replace(first, text="", formula=above / below)
    return None


def _same_relation(reference: Relation, answer: Relation) -> bool:
    if reference.sign != answer.sign:
        return False
    expected, given = _left_minus_right(reference), _left_minus_right(answer)
    if expected is None or given is None or expected.is_number or given.is_number:
        return _same_value(reference.left, answer.left) and _same_value(reference.right, answer.right)
    tolerance = max(side.tolerance for side in (reference.left, reference.right, answer.left, answer.right))
    ratio = constant_ratio(expected, given, 10 * tolerance)
    return ratio is not None and (reference.sign in ("=", r"\ne") or bool(ratio.is_positive))


def _left_minus_right(relation: Relation) -> sympy.Expr | None:
    left, right = relation.left.formula, relation.right.formula
    return None if left is None or right is None else left - right


def _same_value(reference: Value, answer: Value) -> bool:
    units_agree = reference.unit.agrees_with(answer.unit)
    if reference.formula is None or answer.formula is None:
        return units_agree and _as_text(reference) == _as_text(answer)
    if units_agree and _same_number(reference, answer):
        return True
    if not units_agree and reference.unit.measures | answer.unit.measures != {"°", "rad"}:
        return False
    converted = _without_unit(reference, answer), _without_unit(answer, reference)
    return converted != (reference, answer) and _same_number(*converted)


def _same_number(reference: Value, answer: Value) -> bool:
    expected, given = reference.formula, answer.formula
    assert expected is not None and given is not None
    if expected.is_Integer and not reference.tolerance:
        return same_formula(expected, given)  # A whole number is never rounded: 1.234568e8 is not 123456789.
    if same_formula(expected, given, max(reference.tolerance, answer.tolerance)):
        return True
    if bool(reference.tolerance) == bool(answer.tolerance):
        return False
    # One is exact, and the other's digits may be cut off instead of rounded, as in 0.666666.
    raised = expected * (1 + reference.tolerance), given * (1 + answer.tolerance)
    return same_formula(*raised, (reference.tolerance + answer.tolerance) * Fraction(99, 100))


def _without_unit(value: Value, other: Value) -> Value:
    """35% is also 0.35, and 90° is also pi/2."""
    assert value.formula is not None and other.formula is not None
    own = value.unit.measures - other.unit.measures
    if "%" in own:
        return replace(value, formula=value.formula / 100)
    if "°" in own and other.formula.has(sympy.pi):
        return replace(value, formula=value.formula * sympy.pi / 180)
    return value


def _as_text(value: Value) -> str:
    """Letter case and punctuation count only in a formula."""
    text = value.text
    if not re.search(r"[\\^_=+\d]", text):
        text = re.sub(r"^«(?:an?|the)» |[.'\"()]", "", text.casefold())
    return _compact(text)


def _compact(text: str) -> str:
    """Spaces count only between digits."""
    return re.sub(r"(?<!\d) | (?!\d)|(?<=[_^])\{(\w)\}", r"\1", unmarked(text))
