"""Whether an answer only repeats the question.

If the question holds a formula with the reference's value, its task is to rewrite that formula: to factor, expand,
simplify or convert it. Equal value then proves nothing, so the answer must look more like the reference than like
that formula.
"""

import re
from collections import Counter
from decimal import Decimal
from math import gcd

import sympy

from grpo_plugins.rewards.equivalence.asked import Question
from grpo_plugins.rewards.equivalence.equality import same_value
from grpo_plugins.rewards.equivalence.spelling import WORD
from grpo_plugins.rewards.equivalence.values import THOUSANDS, Value, read_value

_SIGN = re.compile(rf"(?P<number>{THOUSANDS}(?:\.\d+)?|\d*\.?\d+)|\\[a-zA-Z]+|{WORD}|[a-zA-Z]|[-+/^!=<>|]")
_SAME_SIGN = {r"\frac": "/", r"\div": "/", ">": "<", r"\ge": r"\le"}
_FRACTION = re.compile(r"\\frac\{-?(\d+)\}\{(\d+)\}|(?<![\d.])(\d+) ?/ ?(\d+)(?![\d.])")
_PLAIN_NUMBER = re.compile(rf"-?(?:[\d,]*\.?\d+|{_FRACTION.pattern})")

Signs = Counter[str | Decimal]


def signs(text: str) -> Signs:
    """The numbers, letters and operators of a formula. Their order, brackets and multiplication signs do not count."""
    found = (
        Decimal(sign[0].replace(",", "")) if sign["number"] else _SAME_SIGN.get(sign[0], sign[0])
        for sign in _SIGN.finditer(text)
    )
    return Counter(sign for sign in found if sign != r"\cdot")


def is_copied(answer: Value, reference: Value, question: Question) -> bool:
    """Whether an answer with the reference's value only repeats the question, or lacks the form that it asks for."""
    if _lacks_asked_form(answer, reference, question):
        return True
    if signs(answer.text) == signs(reference.text):
        return False
    unreduced = question.asks_for("lowest terms") and _is_reducible(answer.text) and not _is_reducible(reference.text)
    unrounded = question.asks_for("rounding") and "." in answer.text and len(answer.text) > len(reference.text)
    for text in question.expressions:
        if not (unreduced or (unrounded and "." in text) or is_nearer(answer.text, text, reference.text)):
            continue
        source = read_value(text)
        if signs(source.text) == signs(reference.text):
            continue
        if not _is_coincidence(source, question) and same_value(reference, source, question):
            return True
    return False


def is_nearer(answer: str, source: str, reference: str) -> bool:
    """Whether the answer is written more like the question's formula than like the reference."""
    own, theirs, right = signs(answer), signs(source), signs(reference)
    lead = _distance(own, right) - _distance(own, theirs)
    if lead > 0 and 2 * (own & theirs).total() >= theirs.total():
        return True
    # 24/48 is as far from 1/2 as from 8/16, but is no step towards it.
    return lead >= 0 and own != right and "/" in own & theirs and _size(own) >= _size(theirs)


def _is_coincidence(source: Value, question: Question) -> bool:
    """Whether a formula of the question may just happen to be the answer, as one coin's 0.5 among other numbers may."""
    plain = _PLAIN_NUMBER.fullmatch(source.text) and not _is_reducible(source.text)
    several = sum(bool(re.search(r"\d", text)) for text in question.expressions) > 1
    return bool(plain) and several and not question.asks_for("a form")


def _lacks_asked_form(answer: Value, reference: Value, question: Question) -> bool:
    if not (reference.formula is not None and reference.formula.free_symbols):
        return False
    if question.asks_for("factors") and _count_factors(answer) < _count_factors(reference) > 1:
        return True
    return question.asks_for("no brackets") and _has_sum_in_product(answer) and not _has_sum_in_product(reference)


def _count_factors(value: Value) -> int:
    """Count the factors that have variables in them. A square counts twice."""
    powers = [factor.as_base_exp() for factor in sympy.Mul.make_args(value.formula)]
    return sum(int(power) if power.is_Integer else 1 for base, power in powers if base.free_symbols)


def _has_sum_in_product(value: Value) -> bool:
    """Whether a product has a sum among its factors. A sum in a fraction, a root or an exponent does not count."""
    factors = [factor for term in sympy.Add.make_args(value.shape) for factor in sympy.Mul.make_args(term)]
    bases = [factor.base if factor.is_Pow and not factor.exp.is_Number else factor for factor in factors]
    return "(" in value.text and any(base.is_Add for base in bases)


def _is_reducible(text: str) -> bool:
    fractions = [[int(number) for number in found if number] for found in _FRACTION.findall(text)]
    radicands = map(int, re.findall(r"\\sqrt\{(\d{1,9})\}", text))
    return any(gcd(*pair) > 1 for pair in fractions) or any(
        sympy.sqrt(each).as_coeff_Mul()[0] > 1 for each in radicands
    )


def _distance(first: Signs, second: Signs) -> int:
    return ((first - second) + (second - first)).total()


def _size(formula: Signs) -> Decimal:
    return sum((sign for sign in formula.elements() if isinstance(sign, Decimal)), Decimal(0))
