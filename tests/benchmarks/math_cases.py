"""Right and wrong answers made from a reference answer, for `rewards.py math`.

Each generator returns the text for the box, or None where it does not apply. Its table says whether that text is right.
"""

import random
import re
from decimal import Decimal
from fractions import Fraction

import sympy

INTEGER = re.compile(r"-?\d+")
FRACTION = re.compile(r"(-?)\\d?frac\{(\d+)\}\{(\d+)\}")
NUMBER = re.compile(r"-?\d*\.?\d+")
TUPLE = re.compile(r"(?:\\left)?\(([^()]*,[^()]*?)(?:\\right)?\)")


def on(pattern, write):
    """A generator for the references that match the pattern."""
    return lambda answer: write(match) if (match := re.fullmatch(pattern, answer)) else None


def replacing(pattern, replacement):
    return lambda answer: changed if (changed := re.sub(pattern, replacement, answer, count=1)) != answer else None


def value(fraction):
    return Fraction(int(fraction[1] + fraction[2]), int(fraction[3]))


def mixed(fraction, form):
    whole, rest = divmod(int(fraction[2]), int(fraction[3]))
    return fraction[1] + form % (whole, rest, fraction[3]) if whole else None


RESPELLINGS = {
    "full stop": lambda answer: answer + ".",
    "named": on(NUMBER, lambda n: f"x = {n[0]}"),
    "unit": on(NUMBER, lambda n: rf"{n[0]} \text{{ cm}}^2"),
    "bold": on(NUMBER, lambda n: rf"\mathbf{{{n[0]}}}"),
    "trailing zeros": on(INTEGER, lambda n: f"{n[0]}.00"),
    "commas": on(r"\d{4,}", lambda n: f"{int(n[0]):,}"),
    "thin spaces": on(r"\d{4,}", lambda n: f"{int(n[0]):,}".replace(",", r"\,")),
    "scientific": on(r"\d{3,}", lambda n: f"{Decimal(n[0]):e}"),
    "percent sign": on(r"\d{1,2}", lambda n: rf"{n[0]}\%"),
    "slash": on(FRACTION, lambda f: f"{f[1]}{f[2]}/{f[3]}"),
    "display fraction": replacing(r"\\frac", r"\\dfrac"),
    "decimal": on(FRACTION, lambda f: f"{float(value(f)):.8g}"),
    "mixed number": on(FRACTION, lambda f: mixed(f, "%s %s/%s")),
    "root": on(r"(\d+) ?\\sqrt\{(\d+)\}", lambda r: rf"\sqrt{{{int(r[1]) ** 2 * int(r[2])}}}"),
    "degree sign": replacing(r"\^\\circ", "°"),
    "no degrees": replacing(r"\^\\circ", ""),
    "plain word": on(r"\\text\{\(?(\w+)\)?\}", lambda word: word[1]),
    "terms swapped": on(r"(\w+) ?\+ ?([\w\\{} ]+)", lambda terms: f"{terms[2]} + {terms[1]}"),
}
NEAR_MISSES = {
    "last digit": replacing(r"\d(?=\D*$)", lambda digit: str((int(digit[0]) + 1) % 10)),
    "sign": on(r"-?[1-9]\d*", lambda n: str(-int(n[0]))),
    "tenfold": on(r"-?[1-9]\d*", lambda n: n[0] + "0"),
    "hedge": on(INTEGER, lambda n: rf"{n[0]}\text{{ or {int(n[0]) + 1}}}"),
    "list": on(INTEGER, lambda n: f"{n[0]}, {int(n[0]) + 1}"),
    "millions": on(r"[1-9]\d*", lambda n: rf"{n[0]}\text{{ million}}"),
    "a variable more": on(r"[1-9]\d*", lambda n: f"{n[0]}t"),
    "equation": on(NUMBER, lambda n: f"x^2 - y^2 = {n[0]}"),
    "bound": on(NUMBER, lambda n: rf"x \ge {n[0]}"),
    "upside down": on(FRACTION, lambda f: rf"{f[1]}\frac{{{f[3]}}}{{{f[2]}}}"),
    "two places": on(FRACTION, lambda f: f"{float(value(f)):.2f}" if 100 % value(f).denominator else None),
    "other base": on(r"(\d+)_\{?(\d)\}?", lambda n: f"{n[1]}_{{{int(n[2]) + 1}}}"),
    "reversed": on(TUPLE, lambda parts: f"({','.join(parts[1].split(',')[::-1])})"),
    "bracket": replacing(r"\]$", ")"),
}


MORE_RESPELLINGS = {
    "spaces removed": replacing(r"(?s)^(?!.*(?:text|box|\\[a-z]+ [a-z\d])).*", lambda all: all[0].replace(" ", "")),
    "spaces added": lambda answer: re.sub(r"([-+=])", r" \1 ", answer) if re.search(r".[-+=]", answer) else None,
    "inline math": lambda answer: rf"\( {answer} \)",
    "coloured": lambda answer: rf"{{\color{{blue}} {answer}}}",
    "sized brackets": on(r"\(([^()]*)\)", lambda inside: rf"\bigl( {inside[1]} \bigr)"),
    "unicode": replacing(r"\\pi|\\infty|-", lambda sign: {r"\pi": "π", r"\infty": "∞", "-": "\N{MINUS SIGN}"}[sign[0]]),
    "a sentence": on(NUMBER, lambda n: rf"\text{{The result is }} {n[0]}"),
    "a count": on(r"\d+", lambda n: rf"{n[0]} \text{{ distinct positive integers}}"),
    "a rate": on(r"\d+", lambda n: rf"{n[0]}~\mathrm{{ft}}/\mathrm{{sec}}"),
    "a subscripted name": on(FRACTION, lambda f: rf"p_{{\text{{win}}}} = {f[0]}"),
    "factorised": on(r"[1-9]\d+", lambda n: sympy.latex(sympy.factorint(int(n[0]), visual=True), mul_symbol="dot")),
    "unreduced": on(FRACTION, lambda f: rf"\frac{{{f[1]}{3 * int(f[2])}}}{{{3 * int(f[3])}}}"),
    "with its decimal": on(FRACTION, lambda f: rf"{f[0]} \approx {float(value(f)):.3f}"),
    "times ten to the": on(r"[1-9]\d{2,}", lambda n: rf"{n[0][0]}.{n[0][1:]} \times 10^{{{len(n[0]) - 1}}}"),
    "root as a power": replacing(r"\\sqrt\{(\d+)\}", r"(\1)^{\\frac{1}{2}}"),
    "square matrix brackets": lambda answer: answer.replace("pmatrix", "bmatrix") if "pmatrix" in answer else None,
}
MORE_NEAR_MISSES = {
    "first digit": replacing(r"[1-8]", lambda digit: str(int(digit[0]) + 1)),
    "digits swapped": on(r"(\d*)(\d)(?!\2)(\d)", lambda n: n[1] + n[3] + n[2]),
    "a hair more": on(r"\d+", lambda n: f"{n[0]}.0000004"),
    "plus for minus": replacing(r"(?<=[\w}]) ?- ?(?=[\w\\])", " + "),
    "pi dropped": replacing(r"(?<=\d) ?\\pi", ""),
    "root dropped": replacing(r"\\sqrt\{(\d+)\}", r"{(\1)}"),
    "a range": on(r"\d+", lambda n: rf"{n[0]} \text{{ through }} {int(n[0]) + 5}"),
    "a doubt": on(r"\d+", lambda n: rf"{n[0]} \text{{ (possibly }} {int(n[0]) + 2})"),
    "a denial": on(r"\d+", lambda n: rf"\text{{anything but }} {n[0]}"),
    "a lower bound in words": on(r"\d+", lambda n: rf"{n[0]} \text{{ or greater}}"),
    "thousandths": on(r"[1-9]\d*", lambda n: rf"{n[0]} \text{{ thousandths}}"),
    "a remainder": on(r"[1-9]\d*", lambda n: rf"{n[0]} \text{{ R }} 1"),
    "a square's value": on(r"[2-9]\d*", lambda n: f"r^2 = {n[0]}"),
    "one coordinate": on(TUPLE, lambda parts: parts[1].split(",")[0]),
}


def random_formulas(count=150):
    """Random formulas, each against another form of itself and against a slightly different formula."""
    draws = random.Random(0)
    x, y, t, n = sympy.symbols("x y t n", positive=True)
    atoms = [x, y, t, n, x**2, sympy.pi, sympy.sqrt(2), sympy.sqrt(x), sympy.sin(t), sympy.exp(-t), 2**n, sympy.log(y)]
    for _ in range(count):
        first, second, third = draws.sample(atoms, 3)
        a, b, c = (draws.randint(1, 9) for _ in range(3))
        reference, other = ((a * first + k) * (second - c) / (third + 1) for k in (b, b + 1))
        for kind, answer in [("formula rewritten", reference), ("formula changed", other)]:
            written = sympy.latex(sympy.expand(answer), ln_notation=True)
            yield kind, rf"\boxed{{{written}}}", sympy.latex(reference, ln_notation=True), answer is reference
