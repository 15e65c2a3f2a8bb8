"""Reads one number or formula, with math-verify's LaTeX parser.

The parser sees only the shape of the formula: each number and variable is a placeholder, filled in afterwards.
Left to itself it reads 2e3 as 6e and 2(3) as 5, rounds decimals, and treats some letters differently under each
version of ANTLR.
"""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

import sympy
from latex2sympy2_extended import latex2sympy
from latex2sympy2_extended.symbols import GREEK_LETTER_MAP

from grpo_plugins.rewards.equivalence.spelling import FUNCTIONS, IN_BRACES, IN_PARENTHESES, WORD, unmarked
from grpo_plugins.rewards.equivalence.units import NUMBER_WORDS, Unit, split_unit

THOUSANDS = r"(?<![\d.])[1-9]\d{0,2}(?:,\d{3})+(?!\d)"
_GREEK = "|".join(sorted((re.escape(letter) for letter in GREEK_LETTER_MAP if letter.isprintable()), reverse=True))
_LETTER = rf"(?:{_GREEK}|\\hbar|\\ell|[a-zA-Z])"
_DERIVATIVE = rf"\\frac\{{d ?{_LETTER} ?\}}\{{d ?{_LETTER} ?\}}"
# One variable: dy/dx, or a letter with any accent, primes, subscript and plain argument, as in I(0).
VARIABLE = (
    rf"{_DERIVATIVE}"
    rf"|(?:\\(?:d?dot|hat|vec|tilde|overline) ?\{{\w+\}}|{_LETTER})'*(?: ?_ ?(?:\{{{IN_BRACES}\}}|{WORD}|\\[a-z]+|\w))?"
    r"(?:(?<!\\pi)(?<![ei])\((?:\d+|[a-z])\))?"
)
_MIXED = re.compile(r"(?<![\d.])\d+(?: ?\\frac\{ ?\d+ ?\}\{ ?\d+ ?\}| \d+/\d+(?![\d.]))")
_FLOOR = re.compile(
    rf"(?<!\\sqrt)\[ ?(\\frac\{{{IN_BRACES}\}}\{{{IN_BRACES}\}}|\\sqrt\{{{IN_BRACES}\}}|\\log_\{{\w+\}} ?\w"
    rf"|(?:\w+|\({IN_PARENTHESES}\)) ?/ ?\w+|[nx]) ?\](?! ?\^)"
)
# Whatever is neither a number, a variable nor known syntax makes the value text.
_TOKEN = re.compile(
    r"(?P<repeating>\d*\.\d*\\overline\{\d+\})"
    rf"|(?P<mixed>{_MIXED.pattern})"
    r"|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
    rf"|(?P<syntax>(?!{_DERIVATIVE})\\(?:{FUNCTIONS}|sec|frac|binom|choose|cdot|div|[lr]floor|[lr]ceil|max|min)(?![a-zA-Z])"
    r"|!(?!!)|[-+/^_(){}\[\]|, ])"
    rf"|(?P<symbol>\\infty|°|{VARIABLE})"
    r"|(?P<unknown>.)"
)
# In \sin x \cdot y, the dot ends the argument.
_BARE_ARGUMENT = re.compile(rf"(\\(?:{FUNCTIONS})(?:[_^]\{{{IN_BRACES}\}})* ?)((?:\\variable\{{\w+\}} ?)+)(?=\\cdot)")
_CONSTANTS = {"e": sympy.E, "i": sympy.I, "pi": sympy.pi, r"\infty": sympy.oo, "°": sympy.pi / 180}


@dataclass(frozen=True)
class Value:
    text: str
    unit: Unit
    formula: sympy.Expr | None
    """The value as a formula.

    It is None for words and for notation that we do not evaluate, which are compared as text.
    """
    tolerance: Fraction = Fraction(0)
    """The relative error that rounding may have put into its decimals."""
    shape: sympy.Expr = sympy.S.Zero
    """The formula as it was written, with a placeholder for each number and variable."""
    leaves: dict[sympy.Symbol, sympy.Expr] = field(default_factory=dict)
    """What each placeholder stands for."""

    def of(self, part: sympy.Expr) -> sympy.Expr:
        """The value of a part of `shape`."""
        return _filled(part, self.leaves)


@lru_cache(maxsize=256)
def read_value(text: str) -> Value:
    text, unit = split_unit(text)
    text = re.sub(THOUSANDS, lambda number: number[0].replace(",", ""), text)
    if (word := unmarked(text).lower()) in NUMBER_WORDS:
        text = str(NUMBER_WORDS.index(word))
    decimals = re.findall(r"\d*\.\d+", text)
    tolerance = max(map(_rounding_error, decimals), default=Fraction(0))
    shape, leaves = _shape_and_leaves(text)
    if shape is None:
        return Value(text, unit, None, tolerance)
    return Value(text, unit, _filled(shape, leaves), tolerance, shape, leaves)


def _rounding_error(decimal: str) -> Fraction:
    """Return the relative error that a decimal may have.

    Six significant digits may be a rounded value, and so may five in six places. Fewer are taken as exact.
    """
    digits = int(decimal.replace(".", ""))
    places = len(decimal.partition(".")[2])
    if digits < (10**4 if places >= 6 else 10**5):
        return Fraction(0)
    return max(Fraction(1, 2 * digits), Fraction(1, 10**15))  # A float's last digits are noise.


def _shape_and_leaves(text: str) -> tuple[sympy.Expr | None, dict[sympy.Symbol, sympy.Expr]]:
    text = re.sub(r"«([^«»])»|(?<=[\d{}+-])«([A-Za-z]{2,3})»", r"\1\2", text)  # variables that were set upright
    if re.search(r"\d [\d.]|\.\d*\.", re.sub(r"\d \d+/\d", "", text)) or re.fullmatch("[A-Z]{3,}", text):
        return None, {}  # Numbers side by side are no product, and the order matters in a run of capitals.
    text = _FLOOR.sub(_floor_or_brackets, _MIXED.sub(_mixed_or_product, text))
    shape = ""
    leaves: dict[sympy.Symbol, sympy.Expr] = {}
    for token in _TOKEN.finditer(text):
        if token.lastgroup == "unknown":
            return None, {}
        if token.lastgroup == "syntax":
            shape += token[0]
            continue
        name = f"v{len(leaves)}"
        shape += rf"\variable{{{name}}}"
        leaves[sympy.Symbol(name)] = _leaf(token)
    return _parse(shape), leaves


def _mixed_or_product(number: re.Match[str]) -> str:
    whole, above, below = re.findall(r"\d+", number[0])
    return number[0] if int(above) < int(below) else rf"{whole}\cdot\frac{{{above}}}{{{below}}}"


def _floor_or_brackets(brackets: re.Match[str]) -> str:
    """Read square brackets as a floor where they mean one.

    Contests write [n/2] for the floor. Around a lone fraction or root of a count, brackets mean nothing else.
    """
    letters = set(re.findall("[a-zA-Z]", re.sub(r"\\[a-z]+", "", brackets[1])))
    is_floor = letters and (letters <= set("kmnpqN") or brackets[0] == brackets.string)
    return rf"\lfloor {brackets[1]}\rfloor " if is_floor else brackets[0]


def _filled(shape: sympy.Expr, leaves: dict[sympy.Symbol, sympy.Expr]) -> sympy.Expr:
    formula = shape.xreplace(leaves)
    if formula.is_Atom:
        return formula
    return formula.replace(_is_odd_root_of_negative, lambda root: -((-root.base) ** root.exp))


def _is_odd_root_of_negative(part: sympy.Expr) -> bool:
    """Whether this is an odd root of a negative number.

    SymPy takes the complex root where school takes the real one.
    """
    return bool(part.is_Pow and part.base.is_negative and part.exp.is_Rational and part.exp.p * part.exp.q % 2)


def _leaf(token: re.Match[str]) -> sympy.Expr:
    text = token[0]
    if token.lastgroup == "number":
        return sympy.Rational(*Decimal(text).as_integer_ratio())
    if token.lastgroup == "mixed":
        whole, above, below = map(sympy.Integer, re.findall(r"\d+", text))
        return whole + above / below
    if token.lastgroup == "repeating":
        start, period = text.rstrip("}").split(r"\overline{")
        places = len(start.partition(".")[2])
        return (int(start.replace(".", "") or 0) + sympy.Rational(int(period), 10 ** len(period) - 1)) / 10**places
    name = re.sub(_GREEK, lambda letter: GREEK_LETTER_MAP[letter[0]], re.sub("[ {}«»]", "", text))
    return _CONSTANTS.get(name, sympy.Symbol(name))


@lru_cache(maxsize=4096)
def _parse(shape: str) -> sympy.Expr | None:
    if shape == r"\variable{v0}":
        return sympy.Symbol("v0")
    shape = _BARE_ARGUMENT.sub(r"\1(\2)", shape)
    try:
        parsed = latex2sympy(shape, normalization_config=None)
    except Exception:  # The parser raises nothing more specific.
        return None
    return parsed if isinstance(parsed, sympy.Expr) else None
