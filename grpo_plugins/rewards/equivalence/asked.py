"""What a question's text shows: its formulas, numbers and letters, and the form that it asks for."""

import re
from functools import cached_property

from grpo_plugins.rewards.equivalence.choices import read_options
from grpo_plugins.rewards.equivalence.spelling import FUNCTIONS, tidy
from grpo_plugins.rewards.equivalence.structure import RELATION, split_outside_brackets
from grpo_plugins.rewards.equivalence.units import NUMBER_WORDS

_DELIMITER = re.compile(r"(?<!\\)\$|(?<!\\)\\[()\[\]]|\\(?:begin|end)\{(?:align|equation|eqnarray|gather)\*?\}|\n\n")
_DRAWING = re.compile(r"\[asy\].*?(?:\[/asy\]|\Z)", re.DOTALL)
_NOT_PROSE = rf"(?<![\\\w{{])(?!(?:{FUNCTIONS}|sec)\b)"
_LONG_WORD = re.compile(rf"{_NOT_PROSE}[^\W\d_]{{4,}}|[\u3000-\u9fff]")
_PROSE = re.compile(
    rf"{_NOT_PROSE}(?:[^\W\d_]{{3,}}|(?i:is|of|to|as|in|by|if|or|an|at|be|it|on|so|we|do))\b(?:'s)?"
    r"|[\u3000-\u9fff\uff1a\uff1f?:\n]|\.(?!\d)"
)
_IN_WORDS = {
    r"square root of \$?([\d.]*\d)": r" \\sqrt{\1} ",
    r"cube root of \$?([\d.]*\d)": r" \\sqrt[3]{\1} ",
    r"(?<=\d)\$? (?:divided by|over) \$?(?=\d)": "/",
    r"(?<=\d)\$? to the power (?:of )?\$?(?=-?\d)": "^",
    r"(?<=\d) percent\b": "%",
    r"(?<=\d) degrees\b": "°",
}
_IMPLIED_NUMBERS = {word: number for number, word in enumerate(NUMBER_WORDS)} | {"squared": 2, "cubed": 3}
_LONGEST_FORMULA = 1000

_REQUESTS = {
    "a form": r"decimal|fraction|percent|mixed number|notation|standard form|radian|degrees|simpl|reduc|lowest|convert"
    r"|rewrite|\bround|化",
    "lowest terms": r"simpl|reduc|lowest|化简|最简",
    "factors": r"(?:^|[.,:)\n] *|\b(?:and|then|please|completely|fully) )factor\b|\bfactor(?:i[sz]|ed|ing)|因式",
    "a value": r"\b(?:compute|evaluate|calculate)|计算",
    "no brackets": r"\bexpand|\bmultiply out|展开",
    "a line": r"\b(?:line|plane|asymptote|directrix|axis|locus|tangent|equation of)|直线|准线",
    "rounding": r"\bround|nearest|decimal place|significant|approximat",
}


class Question:
    """A question's text. Most answers need nothing from it, so each part is read when it is first used."""

    def __init__(self, text: str) -> None:
        self._text = _DRAWING.sub(" ", text)

    def asks_for(self, request: str) -> bool:
        return bool(re.search(_REQUESTS[request], self._text, re.IGNORECASE))

    @cached_property
    def options(self) -> dict[str, str]:
        return read_options(self._text)

    @cached_property
    def formulas(self) -> list[str]:
        """The question's formulas, tidied.

        Dollar signs may be missing or mean money, so any stretch without prose counts.
        """
        text = self._text
        for words, formula in _IN_WORDS.items():
            text = re.sub(words, formula, text)
        pieces = [piece for piece in _DELIMITER.split(text) if len(piece) < _LONGEST_FORMULA or _PROSE.search(piece)]
        stretches = {stretch.strip(" ,") for piece in pieces for stretch in _PROSE.split(piece)}
        stretches |= {piece for piece in pieces if not _LONG_WORD.search(piece)}
        tidied = [tidy(stretch.replace("&=", "=")) for stretch in sorted(stretches) if len(stretch) < _LONGEST_FORMULA]
        return sorted({part for formula in tidied for part in split_outside_brackets(formula, "[,;⏎]")[::2] if part})

    @cached_property
    def expressions(self) -> list[str]:
        """The formulas, with each side of an equation or inequality on its own."""
        return sorted({side for each in self.formulas for side in split_outside_brackets(each, RELATION)[::2] if side})

    @cached_property
    def numbers(self) -> set[int]:
        words = re.findall(r"[0-9]{1,30}|[a-z]+", self._text.lower())
        return {int(_IMPLIED_NUMBERS.get(word, word)) for word in words if word.isdigit() or word in _IMPLIED_NUMBERS}

    @cached_property
    def letters(self) -> set[str]:
        """The letters that the question's formulas use as variables."""
        return set(re.findall("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+|«.*?»", "", " ".join(self.formulas))))
