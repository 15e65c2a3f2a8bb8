"""Whether two formulas are equal, by their values at fixed points. Simplifying is slower, and often gives up."""

import random
from collections.abc import Iterator
from fractions import Fraction
from math import lcm

import sympy
from math_verify import verify

_DIGITS = 60
_NOISE = sympy.Rational(1, 10**40)
_COUNTERS = set("kmnN")
"""The letters that stand for whole numbers, so that floor(n/2) equals ceil((n-1)/2)."""

_Point = dict[sympy.Symbol, sympy.Expr]


def same_formula(reference: sympy.Expr, answer: sympy.Expr, tolerance: Fraction = Fraction(0)) -> bool:
    """Whether two formulas are equal up to a relative `tolerance`.

    Without one, rational numbers must be equal to the last digit.
    """
    if reference.has(sympy.nan, sympy.zoo) or answer.has(sympy.nan, sympy.zoo):
        return False
    difference = reference - answer
    if reference == answer or difference == 0:
        return True
    if difference.has(sympy.oo, -sympy.oo, sympy.nan):
        return False
    if not tolerance and not difference.is_Add and difference.is_zero is False:
        return False  # Such as 1, which no number of digits would show beside 2^1009.
    compared = False
    for point in _points(reference, answer):
        expected, got = _value_at(reference, point), _value_at(answer, point)
        if expected is None or got is None:
            continue
        if (expected.is_zero or got.is_zero) and abs(expected - got) < _NOISE:
            continue  # No error is small relative to zero, so this point cannot tell.
        if abs(expected - got) > max(abs(expected), abs(got)) * (sympy.Rational(tolerance) + _NOISE):
            return False
        compared = True
    return compared or verify(sympy.S.Zero, difference, timeout_seconds=None)


def constant_ratio(reference: sympy.Expr, answer: sympy.Expr, tolerance: Fraction) -> sympy.Expr | None:
    """The number c, other than 0, for which reference = c * answer, if there is one."""
    point = next(_points(reference, answer))
    expected, got = _value_at(reference, point), _value_at(answer, point)
    if not expected or not got:
        return None
    ratio = expected / got
    return ratio if same_formula(reference, ratio * answer, tolerance) else None


def _value_at(formula: sympy.Expr, point: _Point) -> sympy.Expr | None:
    value = formula.xreplace(point).evalf(_DIGITS)
    return value if value.is_number and value.is_finite else None


def _points(*formulas: sympy.Expr) -> Iterator[_Point]:
    """Yield the points at which formulas are compared.

    Variables are positive, as lengths and masses are, unless a formula has a corner that shows their sign.
    """
    variables = sorted(set().union(*(formula.free_symbols for formula in formulas)), key=str)
    if not variables:
        yield {}
        return
    corners = any(map(_has_corner, formulas))
    steps = set().union(*(formula.atoms(sympy.floor, sympy.ceiling) for formula in formulas))
    divided = set().union(*(step.free_symbols for step in steps if step.args[0].as_numer_denom()[1] != 1))
    whole = {each for each in variables if each.name in _COUNTERS or (each in divided and each.name not in "xyz")}
    draws = random.Random(0)
    for number in range(24 if corners or steps else 6):
        point = {}
        for variable in variables:
            if variable in whole:
                value = sympy.Integer(2 + number + draws.randrange(0, 7, 2))
            else:
                value = sympy.Float(draws.uniform(0.1, 1) * 2 ** (number % 12), _DIGITS)
            point[variable] = draws.choice([value, -value]) if corners else value
        yield point
    if steps:  # A floor and a ceiling meet where a division is exact, which a random point would miss.
        period = min(lcm(*(int(number.q) for step in steps for number in step.atoms(sympy.Rational))), 10**4)
        for value in (period, 2 * period, period + 1):
            yield dict.fromkeys(variables, sympy.Integer(value))
        for _ in range(12):
            yield {variable: sympy.Integer(draws.randint(1, 12)) for variable in variables}


def _has_corner(formula: sympy.Expr) -> bool:
    """Whether a formula has an absolute value, a maximum or a minimum. The root of a square counts too."""
    roots = [power for power in formula.atoms(sympy.Pow) if power.exp.is_Rational and power.exp.q % 2 == 0]
    return formula.has(sympy.Abs, sympy.Max, sympy.Min) or any(_is_square(root.base) for root in roots)


def _is_square(formula: sympy.Expr) -> bool:
    if not formula.free_symbols or formula.is_Symbol:
        return False
    powers = [factor.as_base_exp() for factor in sympy.Mul.make_args(formula.factor()) if factor.free_symbols]
    return all(exponent.is_even for _, exponent in powers)
