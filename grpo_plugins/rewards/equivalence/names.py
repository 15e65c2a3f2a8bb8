"""Whether two names before an equals sign, such as f(n) and f(m), name the same thing."""

import re
from dataclasses import replace

import sympy

from grpo_plugins.rewards.equivalence.forms import Named
from grpo_plugins.rewards.equivalence.values import Value

_OF_VARIABLES = re.compile(r"(\w)(?:\(([a-z](?:,[a-z])*)\)|_([ijkmn]))")


def same_name(name: str, other: str) -> bool:
    """Whether two names mean the same thing.

    Two different variables are two different claims, but x_1 may stand for x, and a word or f(x) for any.
    """
    if name == other:
        return True
    if "_" in name and "_" in other:
        return False
    stems = [re.split(r"[_(]", each)[0] for each in (name, other)]
    if stems[0] == stems[1] and "(" in name and "(" in other:  # f(1) is not f(2), but P(1) may be P(X = 1).
        return _numbers(name) == _numbers(other)
    return stems[0] == stems[1] or any(map(is_word, stems)) or {*stems} == {*"fy"}


def is_word(name: str) -> bool:
    return bool(re.fullmatch("[A-Za-z][a-z]{2,}[A-Za-z]*", name))


def with_arguments_of(name: str, answer: Named) -> Named:
    """Rewrite f(m) = 3m as f(n) = 3n, if the other name is f(n). The same goes for a_k and a_n."""
    theirs, own = _OF_VARIABLES.fullmatch(name), _OF_VARIABLES.fullmatch(answer.name)
    if not (theirs and own and theirs[1] == own[1] and isinstance(answer.value, Value)):
        return answer
    new, old = (sympy.symbols(each[2] or each[3], seq=True) for each in (theirs, own))
    if len(new) != len(old) or answer.value.formula is None:
        return answer
    swaps = dict(zip(new, old, strict=True)) | dict(zip(old, new, strict=True))
    return Named(name, replace(answer.value, formula=answer.value.formula.xreplace(swaps)))


def _numbers(name: str) -> list[str]:
    return re.findall(r"-?\d+|\\pi", name)
