"""Letters that an answer may choose for itself: arbitrary constants, and the whole number in a period."""

import re
from collections.abc import Iterator
from itertools import permutations

import sympy

from grpo_plugins.rewards.equivalence.asked import Question

_CONSTANT = re.compile(r"[cCK](?:_\d)?")
_NAME_FOR_A_CONSTANT = re.compile(r"[a-dkA-DK](?:_\d)?")
_PERIODS = set("kmnlK")
_MOST_RENAMED = 4


def renamings(reference: sympy.Expr, answer: sympy.Expr, question: Question) -> Iterator[sympy.Expr]:
    """The answer, with the reference's free letters in the place of its own. The question's letters are never free."""
    constants = {letter for letter in reference.free_symbols if _is_constant(letter, reference)}
    periods = {letter for letter in reference.free_symbols if _counts_periods(letter, reference)}
    free = sorted((letter for letter in constants | periods if letter.name[0] not in question.letters), key=str)
    own = answer.free_symbols - (reference.free_symbols - set(free))
    if not 0 < len(free) == len(own) <= _MOST_RENAMED:
        return
    for letters in permutations(sorted(own, key=str)):
        names = dict(zip(letters, free, strict=True))
        if all(
            old.name in _PERIODS if new in periods else _may_be_constant(old, question) for old, new in names.items()
        ):
            yield answer.xreplace(names)


def _is_constant(letter: sympy.Symbol, formula: sympy.Expr) -> bool:
    """Whether a letter is an arbitrary constant, such as the C of x^2 + C.

    That of mc^2 or of a + b + c is a quantity.
    """
    others = {other.name for other in formula.free_symbols if not _CONSTANT.fullmatch(other.name)}
    if not _CONSTANT.fullmatch(letter.name) or any(power.base == letter for power in formula.atoms(sympy.Pow)):
        return False
    return "_" in letter.name or (bool(others & {*"xytuzn", "theta"}) and "b" not in others)


def _may_be_constant(letter: sympy.Symbol, question: Question) -> bool:
    return bool(_NAME_FOR_A_CONSTANT.fullmatch(letter.name)) and letter.name not in question.letters


def _counts_periods(letter: sympy.Symbol, formula: sympy.Expr) -> bool:
    """Whether a letter counts periods, as the k of pi/4 + k pi does."""
    return letter.name in _PERIODS and formula.has(sympy.pi) and bool((formula.diff(letter) / sympy.pi).is_Rational)
