"""One spelling for the many ways in which people and models type the same answer.

Words come out marked, as in `5 «cm»`, so that no later step takes a word for a product of variables, or the reverse.
"""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache


def _nested(opening: str, closing: str, depth: int = 6) -> str:
    """A pattern for text in which these brackets are balanced."""
    inner = rf"|\{opening}{_nested(opening, closing, depth - 1)}\{closing}" if depth else ""
    return rf"(?:[^\{opening}\{closing}]{inner})*+"


IN_BRACES = _nested("{", "}")
IN_PARENTHESES = _nested("(", ")")
WORD = r"«[^«»]+»"
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|arcsec|ln|log|exp|sqrt"

_SYMBOLS = {
    "\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": r"\cdot ", "·": r"\cdot ", "⋅": r"\cdot ",
    "÷": r"\div ", "±": r"\pm ", "∓": r"\mp ", "√": r"\sqrt ", "∛": r"\sqrt[3]", "∞": r"\infty ", "≤": r"\le ",
    "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in ", "\N{UNION}": r"\cup ", "∅": r"\emptyset ",
    "\N{DOUBLE-STRUCK CAPITAL R}": r"\mathbb{R}", "⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ",
    "⟨": "(", "⟩": ")", "\N{PRIME}": "'", "\N{RIGHT SINGLE QUOTATION MARK}": "'", "≡": r"\equiv ", "º": "°", "˚": "°",
    "、": ",", "。": ".", "或": " or ", "和": " and ", "«": "", "»": "",
}  # fmt: skip
# Each command, with the other names for it.
_SYNONYMS = {
    "frac": "dfrac tfrac cfrac nicefrac sfrac", "binom": "dbinom tbinom", "cdot": "times ast", "log": "lg",
    "le": "leq leqslant", "ge": "geq geqslant", "ne": "neq", "emptyset": "varnothing", "setminus": "backslash",
    "epsilon": "varepsilon", "phi": "varphi", "theta": "vartheta", "overline": "bar", "dots": "ldots cdots",
    "{": "lbrace", "}": "rbrace", "sec": "operatorname{sec}", "approx": "sim simeq",
}  # fmt: skip
_ARGUMENT = rf"\s*(?:\{{({IN_BRACES})\}}|(\\[a-zA-Z]+|\w))"
_MATRIX = r"\{(?:[pb]?|small)matrix\}|\{array\}(?:\{[lcr ]+\})?"
# Letters outside \text are a word if they hold an o, which is rarely a variable, if they are a common short word or
# four letters with a vowel, or if they are a unit that follows a number.
_BARE_WORD = (
    r"[A-Za-z]+o[a-z]*|[Oo][a-z]+|(?i:and|the|yes|is|are|all|any|per|day|men|six|ten)"
    r"|(?<![\d}])(?=[A-Za-z][a-z]{3})(?:[A-Za-z][a-z]*[aeiu][a-z]*|[AEIUaeiu][a-z]*[rsty])"
    r"|(?<=[\d} /])(?:[ckm]m|kg|m[lL]|ft|lbs?|mph|hrs?|min|sec|sq|deg|rad|k?Hz|pct)(?! ?[-+])"
)

_Rule = tuple[str, str | Callable[[re.Match[str]], str]]


def _mark_words(text_command: re.Match[str]) -> str:
    return re.sub(rf"{WORD}|\\[a-zA-Z]+|([^\W\d_]+)", _marked, text_command[1])


def _marked(match: re.Match[str]) -> str:
    return f"«{match[1]}»" if match[1] else match[0]


def _braced_arguments(match: re.Match[str]) -> str:
    return rf"\{match[1]}{{{match[2] or match[3] or ''}}}{{{match[4] or match[5] or ''}}}"


_LAYOUT: list[_Rule] = [
    (r"^(?!.*\\begin)(.*)$", lambda whole: re.sub(r"\\\\(?=[a-zA-Z]{2})", r"\\", whole[0])),  # escaped twice
    # A whole number after _ or ^ gets braces, so that 2^10 is 1024.
    (r"(?<=\\log)_(?!10)(\d)|_(\d+)", r"_{\1\2}"),
    (r"\^ ?(-?\d+(?:\.\d+)?)", r"^{\1}"),
    # Spaces between thousands go, and then a comma in braces is a decimal mark.
    (r"(?<=\d)(?:,\\! ?|\{,\} ?|\\[,;: ] ?|[~ ])(?=\d{3}(?![\d/]))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    # Line breaks get a sign of their own. Spacing, sizes, colours and math delimiters go.
    (r"\\\\(?:\[\w+\])?", "⏎"),
    (r"\\[,;:> ]|~|\\q?quad|\\hspace\{[^{}]*\}", " "),
    (r"(?<!\\)\$|\\[()\[\]!]|\\(?:displaystyle|textstyle|limits|[lL]arge|LARGE|[hH]uge)|\\(?:text)?color\{\w+\}", ""),
    (r"\\(?:left|right|middle|[bB]igg?[lr]?)(?![a-zA-Z])\.?", ""),
    (r"^\s*\*\*(.*)\*\*\s*$", r"\1"),
    # Each sign gets one name.
    *(
        (rf"\\(?:{'|'.join(map(re.escape, names.split()))})(?![a-zA-Z])", rf"\\{to} ")
        for to, names in _SYNONYMS.items()
    ),
    (r"\\[lr]?vert|\\mid", "|"),
    (r"\\langle|\\lparen", "("),
    (r"\\rangle|\\rparen", ")"),
    (rf"\{{([^{{}}]*)\\over(?![a-z])({IN_BRACES})\}}", r"\\frac{\1}{\2}"),
    (r"\\prime(?![a-z]) ?", "'"),
    (r"\^ ?(?:('+)|\{ ?('+)\})", r"\1\2"),
    (r"\^ ?\{ ?('+)(?=\d)", r"\1^{"),
    (r'(?<=\d)"', "''"),
    (r"\\equiv(?![a-z])(?!.*mod)", "="),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"\*\*", "^"),
    (r"\*|(?<=\d) ?x ?(?=10\^)", r"\\cdot "),
    (r"\\?%", "%"),
    (r"(?:\{\})?\^ ?(?:\\circ|°|o\b|\{ ?(?:\\circ|°|o) ?\})|\\(?:text)?deg(?:ree)?\b", "°"),
    # A matrix goes between ⟦ and ⟧, and the lines of any other environment become a list.
    (rf"[(\[] ?(\\begin(?:{_MATRIX}).*?\\end(?:{_MATRIX})) ?[)\]]", r"\1"),
    (rf"\\begin(?:{_MATRIX})", "⟦"),
    (rf"\\end(?:{_MATRIX})", "⟧"),
    (r"\\begin\{(cases|aligned|align\*?|gathered)\}(.*?)\\end\{\1\}", lambda lines: lines[2].replace("&", " ")),
]
_WORDS: list[_Rule] = [
    # An upright e, i or d is still mathematics.
    (r"\\(?:mathrm|text|operatorname) ?\{([dei])\}", r"\1"),
    (r"\\(?:rm|bf|it)(?![a-zA-Z]) ?([^{}]*)", r"\\text{\1}"),
    # p.m. becomes one word.
    (r"(?i)(?<![a-z])([ap])\.? ?m\.(?![a-z])|(?<=\d )([ap])m$", r"\\text{\1\2m}"),
    # Plain sqrt(2), np.pi and inf get their commands.
    (rf"(?<![\\a-zA-Z])(?:np\.|math\.)?({FUNCTIONS}|pi)(?![a-zA-Z])", r"\\\1"),
    (r"(?i)(?<![\\a-z])inf(?:inity)?(?![a-z])", r"\\infty"),
    (r"\\mathbb ?\{?([A-Z])\}?", r"\\set\1 "),
]
# These are repeated, since they nest.
_WRAPPERS: list[_Rule] = [
    (rf"\\(?:math(?:bf|it|sf)|boldsymbol|bm|underline|boxed|operatorname) ?\{{({IN_BRACES})\}}", r"\1"),
    (rf"\\(?:text(?:bf|it|rm|sf|tt|normal|up)?|mathrm|[mh]box|emph) ?\{{({IN_BRACES})\}}", _mark_words),
    # Arguments get braces, as in \frac12, \sqrt(x) and \sqrt2.
    (rf"\\(frac|binom)(?! ?\{{{IN_BRACES}\}}\{{){_ARGUMENT}{_ARGUMENT}", _braced_arguments),
    (rf"(\\sqrt(?:\[\w+\])?|\^) ?\(({IN_PARENTHESES})\)", r"\1{\2}"),
    (rf"(\\sqrt(?:\[\w+\])?) ?(\\frac ?\{{{IN_BRACES}\}}\{{{IN_BRACES}\}}|\d+(?:\.\d+)?|\\[a-z]+|[a-zA-Z])", r"\1{\2}"),
]
_FINISH: list[_Rule] = [
    (r"\s+", " "),
    # The subscript comes first.
    (r"(?<=[a-zA-Z])(\^\{\w+\})(_\{\w+\})", r"\2\1"),
    # Words outside \text are marked too, and so is the m/s of a speed.
    (rf"{WORD}|\\[a-zA-Z]+|(?<![a-zA-Z])({_BARE_WORD})(?![a-zA-Z])", _marked),
    (r"(?<=[\d}] )(m|«km»)/(s|h)(?![a-zA-Z])", lambda speed: f"«{speed[1].strip('«»')}»/«{speed[2]}»"),
    # 5th is 5.
    (r"(?<=\d)(?:\^\{ ?«(?:st|nd|rd|th)» ?\}|\^?«(?:st|nd|rd|th)»|\^\{th\}|(?:(?<=1)st|(?<=2)nd|(?<=3)rd|th)$)", ""),
    (r"\\(sin|cos|tan|cot|sec|csc) ?\^\{ ?-1 ?\}", r"\\arc\1 "),
    (r"\(?(?:«mod»|\\[pb]?mod) ?\{?(\w+)\}?\)?", r"\\bmod \1"),
    (r"(\.\d*)\\dot ?\{?(\d)\}?$", r"\1\\overline{\2}"),
    # 9:00 is 9.
    (r"(?<=\d):00(?![\d:])", ""),
    # After a number, the sun's mass, luminosity or radius is a unit.
    (r"((?:^|=|\\approx)(?:[-\d. ^{}]|\\cdot)*[\d}]) ?([MLR])_\{?\\odot\}?$", r"\1 «\2sun»"),
    # Dots after a decimal, and punctuation at the end, go.
    (r"(\.\d+) ?(?:\\dots|\.\.\.)", r"\1"),
    (r"(\\(?:frac|binom|sqrt|overline)) ", r"\1"),
    # dy/dx is y'.
    (r"\\frac\{d ?([a-z]) ?\}\{d ?x ?\}", r"\1'"),
    (r"\\frac\{d\^\{2\} ?([a-z]) ?\}\{d ?x\^\{2\} ?\}", r"\1''"),
    (r"^ |[ .,;⏎]+$", ""),
]


@lru_cache(maxsize=1024)  # A group shares its reference, and most of its answers.
def tidy(text: str) -> str:
    text = _apply(_LAYOUT + _WORDS, " ".join(_from_unicode(text).split()))
    while (unwrapped := _apply(_WRAPPERS, text)) != text:
        text = unwrapped
    return _apply(_FINISH, text)


def unmarked(text: str) -> str:
    return text.replace("«", "").replace("»", "")


def compact(text: str) -> str:
    """Return tidied text without its spaces, except those between digits."""
    return re.sub(r"(?<!\d) | (?!\d)|(?<=[_^])\{(\w)\}", r"\1", unmarked(text))


def _apply(rules: list[_Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _from_unicode(text: str) -> str:
    if text.isascii():
        return text
    # NFKC turns a raised 2 into a plain one, and 1½ into 11/2, so those are set apart first.
    text = re.sub("[⁻⁰¹²³⁴-⁹ⁿ]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = re.sub("[①-⑨]", r"(\g<0>)", text)
    symbols = str.maketrans(_SYMBOLS)
    text = unicodedata.normalize("NFKC", text.translate(symbols)).translate(symbols)
    return re.sub("(\\d+)\N{FRACTION SLASH}(\\d+)", r"\\frac{\1}{\2}", text)
