"""Whether a formula is a finished answer, or leaves work for the grader to do, as 47^2 - 43^2 does.

This looks at how the formula was written: a tree whose leaves are placeholders for its numbers and variables.
"""

from collections.abc import Iterator

import sympy

from grpo_plugins.rewards.equivalence.algebra import same_formula
from grpo_plugins.rewards.equivalence.values import Value

_SPARE_LEAVES = 2
"""How many more numbers and variables an answer may have than the reference, so that 2(x - 1) + 5 passes for 2x + 3."""


def is_finished(answer: Value, reference: Value) -> bool:
    """Whether an answer with the reference's value is finished.

    A reference that has work left in it, such as 2^{1009}, allows any.
    """
    if answer.formula is None or reference.formula is None or _is_numeral(answer, answer.shape) or has_work(reference):
        return True
    if has_work(answer) or (reference.formula.is_Rational and same_formula(reference.formula, answer.formula)):
        return False
    if not answer.formula.is_number:
        return len(answer.leaves) <= len(reference.leaves) + _SPARE_LEAVES or not _collects_when_expanded(answer)
    # cos 15° is not yet a sum of roots. But ln 2 is the exact form of 0.6931.
    return not calls_function(answer) or calls_function(reference) or "." in reference.text


def has_work(value: Value) -> bool:
    """Whether any part of a value is arithmetic that is still to be done."""
    if value.formula is None:
        return False
    has_variables = bool(value.formula.free_symbols)
    return _has_work(value, value.shape, has_variables) or (not has_variables and _collects_when_expanded(value))


def factorisation(value: Value) -> set[int]:
    """The primes of a number that is written as a product of prime powers, such as 2^3 * 5; otherwise none."""
    if value.formula is None or not value.formula.is_Rational:
        return set()
    factors = [factor for factor, _ in _factors(value.shape)]
    powers = [factor.as_base_exp() if factor.is_Pow else (factor, sympy.S.One) for factor in factors]
    if not all(base.is_Atom and _is_whole(value, exponent) for base, exponent in powers):
        return set()
    primes = {int(prime) for base, _ in powers if (prime := value.of(base)).is_Integer and prime.is_prime}
    return primes if len(primes) == len(factors) and any(factor.is_Pow for factor in factors) else set()


def _has_work(value: Value, part: sympy.Expr, has_variables: bool) -> bool:
    if part.is_Atom or _is_numeral(value, part):
        return False
    if has_variables and part.is_Pow and all(side.is_Atom for side in part.args) and not part.exp.is_Number:
        return False  # such as the 3^2 under an ellipse's x^2
    result = value.of(part)
    if part.is_Add:
        pieces = _terms(value, part)
        undone = _repeats([value.of(term).as_coeff_Mul()[1] for term in pieces])
    elif part.is_Mul:
        pieces = [factor for factor, _ in _factors(part)]
        undone = _factors_combine(value, part)
    elif part.is_Pow:
        pieces = list(part.args)
        undone = not part.exp.is_Number and value.of(part.exp).is_Integer and _is_surd(value.of(part.base))
    else:
        pieces = list(part.args)
        undone = result.is_number and not result.has(sympy.Function) and part.func != sympy.exp
    return bool(result.is_Rational or undone) or any(_has_work(value, piece, has_variables) for piece in pieces)


def _is_numeral(value: Value, part: sympy.Expr) -> bool:
    """Whether a part is one number as people write it: -3, 0.5, 2/4 or 1.2 * 10^5. But 18/2 is a division."""
    if part.is_Add:
        return len(terms := _terms(value, part)) == 1 and _is_numeral(value, terms[0])
    factors = list(_factors(part))
    numbers = [(factor, below) for factor, below in factors if not _is_power_of_ten(value, factor)]
    if len(factors) > 2 or not all(factor.is_Atom and value.of(factor).is_Rational for factor, _ in numbers):
        return False
    if len(numbers) < 2:
        return len(factors) - len(numbers) < 2
    (first, first_below), (second, second_below) = numbers
    whole = value.of(first).is_Integer and value.of(second).is_Integer
    divisor = value.of(first if first_below else second)
    return first_below != second_below and whole and (divisor == 1 or not value.of(part).is_Integer)


def _is_power_of_ten(value: Value, part: sympy.Expr) -> bool:
    return bool(part.is_Pow and part.base.is_Atom and value.of(part.base) == 10 and _is_whole(value, part.exp))


def _is_whole(value: Value, part: sympy.Expr) -> bool:
    return bool(value.of(part).is_Integer) and _is_numeral(value, part)


def _factors_combine(value: Value, product: sympy.Expr) -> bool:
    """Whether a product has factors to combine, as in 2 * 3 pi, sqrt(2) sqrt(3), (1 + i)(2 - i) or x^5 / x^2."""
    kinds: list[object] = []
    for factor, below in _factors(product):
        result = value.of(factor)
        base, exponent = result.as_base_exp()
        if result == 1 or _is_power_of_ten(value, factor):
            continue
        if result.is_Rational:
            kinds.append(("number", below))
        elif _is_surd(result) and result != sympy.I:
            kinds.append("sum" if result.is_Add else ("root", below))
        elif base.is_Symbol and exponent.is_Integer:
            kinds.append(base)
    return _repeats(kinds)


def _collects_when_expanded(value: Value) -> bool:
    """Whether brackets hide terms of one kind, as in 3(x + 1) - 2(x - 4)."""
    sums = [_terms(value, part) for part in sympy.preorder_traversal(value.shape) if part.is_Add]
    return any(
        _repeats([each.as_coeff_Mul()[1] for term in terms for each in sympy.Add.make_args(_expanded(value.of(term)))])
        for terms in sums
    )


def _expanded(formula: sympy.Expr) -> sympy.Expr:
    return sympy.expand_mul(formula, deep=False)


def _terms(value: Value, part: sympy.Expr) -> list[sympy.Expr]:
    """Return the terms of a sum, without the 0i of 3 + 0i."""
    if part.is_Add:
        return [term for argument in part.args for term in _terms(value, argument)]
    return [] if any(factor.is_Atom and value.of(factor) == 0 for factor, _ in _factors(part)) else [part]


def _factors(part: sympy.Expr, below: bool = False) -> Iterator[tuple[sympy.Expr, bool]]:
    """Each factor but a minus sign, and whether it stands below the fraction's line."""
    if part.is_Mul:
        for argument in part.args:
            yield from _factors(argument, below)
    elif part.is_Pow and part.exp == -1:
        yield from _factors(part.base, not below)
    elif part != -1:
        yield part, below


def _is_surd(formula: sympy.Expr) -> bool:
    """Whether a formula is a number made of fractions, roots and i alone."""
    return bool(formula.is_number) and not formula.has(sympy.pi, sympy.E, sympy.Function)


def calls_function(value: Value) -> bool:
    return any(call.func != sympy.exp for call in value.shape.atoms(sympy.Function, sympy.Max, sympy.Min))


def _repeats(items: list) -> bool:
    return len(set(items)) < len(items)
