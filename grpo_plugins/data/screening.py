"""Rejects rephrasings that visibly change the problem. No rule here can prove that the meaning is kept."""

import re
from collections import Counter
from collections.abc import Iterable
from enum import StrEnum

from grpo_plugins.data.questions import Question
from grpo_plugins.data.text import plain_text
from grpo_plugins.data.wording import remarks


class Rejection(StrEnum):
    cut_off = "cut off"
    empty = "empty"
    repeats_original = "repeats the original"
    repeats_another = "repeats another"
    adds_remark = "adds a remark of its own"
    gives_answer = "gives the answer away"
    changes_formula = "changes a formula"
    changes_number = "changes a number"
    changes_length = "under half or over twice the length"


# "One" is left out: it is a pronoun as often as a number.
_UNITS = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {
    **{word: str(value) for value, word in enumerate(f"{_UNITS} eighteen nineteen".split(), 2)},
    **{word: f"{value}0" for value, word in enumerate(_TENS.split(), 2)},
    **{word: word for word in ("hundred", "thousand", "million", "billion", "dozen", "third", "fourth", "fifth")},
    **{"zero": "0", "half": "half", "quarter": "fourth", "twice": "2", "double": "2", "thrice": "3", "triple": "3"},
}
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)}\]])-)?(?:\\?\$)?(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<percent>\s?(?:\\?%|percent\b))?"
    rf"|\b(?P<word>{'|'.join(_NUMBER_WORDS)})s?\b"
)
_OPERAND = r"\(*(?:\d+(?:\.\d+)?[a-z]?|[a-z])(?:\(\w+\))?\)*(?!\w)"
_FORMULA = re.compile(
    "|".join(
        [
            r"\[asy\].*?\[/asy\]|```.*?```|\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)|\\begin\{(\w+\*?)\}.*?\\end\{\1\}",
            # A dollar sign is money after an amount, before an amount and a word, or if its partner opens an amount.
            r"(?<![\\\d])\$(?!\d[\d,.]*\s+[a-z]{2,}\s)(?:\\.|[^$\\])+\$(?!\.?\d)",
            rf"(?<![\w']){_OPERAND}(?:\s*(?:[<>!]=|[-+*/^=<>\u00d7\u00f7\u2264\u2265])\s*-?{_OPERAND})+",
        ]
    ),
    re.DOTALL | re.IGNORECASE,
)
_FORMULA_PADDING = re.compile(r"\s|\$|\\[][()]")
_ANSWER_MARK = re.compile(r"\\boxed|####|\banswer is\b|\b(?:answer|solution):", re.IGNORECASE)


def screen(wording: str, question: Question, accepted: Iterable[str], *, cut_off: bool = False) -> Rejection | None:
    """The first rule that the wording breaks."""
    if cut_off:
        return Rejection.cut_off
    if not (words := _words(wording)):
        return Rejection.empty
    original_words = _words(question.text)
    if words == original_words and _formulas(wording) == _formulas(question.text):
        return Rejection.repeats_original
    if any(words == _words(other) for other in accepted):
        return Rejection.repeats_another
    if remarks(wording) > remarks(question.text):
        return Rejection.adds_remark
    if _answer_mentions(wording, question.answer) > _answer_mentions(question.text, question.answer):
        return Rejection.gives_answer
    if _formulas(wording) != _formulas(question.text):
        return Rejection.changes_formula
    if _numbers(wording) != _numbers(question.text):
        return Rejection.changes_number
    # The allowance lets a very short question become a sentence.
    if not len(question.text) / 2 <= len(wording) <= 2 * len(question.text) + 40:
        return Rejection.changes_length
    return None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", plain_text(text).casefold())


def _numbers(text: str) -> Counter[str]:
    return Counter(map(_number_value, _NUMBER.finditer(plain_text(text).casefold())))


def _number_value(match: re.Match[str]) -> str:
    if match["word"]:
        return _NUMBER_WORDS[match["word"]]
    digits = match["digits"].replace(",", "")
    if "." in digits:
        digits = digits.strip("0").rstrip(".") or "0"
    return f"{match['sign'] or ''}{digits}{'%' if match['percent'] else ''}"


def _formulas(text: str) -> set[str]:
    formulas = (_FORMULA_PADDING.sub("", match[0]).rstrip(".,;?") for match in _FORMULA.finditer(plain_text(text)))
    return {formula for formula in formulas if not _NUMBER.fullmatch(formula)}


def _answer_mentions(text: str, answer: str) -> int:
    """Count how often a text mentions the answer. A question may rightly hold its own: "Which is larger, 3 or 5?"."""
    marks = len(_ANSWER_MARK.findall(text))
    if number := _NUMBER.fullmatch(answer := plain_text(answer).strip()):
        return marks + _numbers(text)[_number_value(number)]
    if not (parts := re.sub(r"^\\text\{(.*)\}$", r"\1", answer).split()) or len(answer) > len(text):
        return marks
    spelling = r"\s*".join(map(re.escape, parts))
    # Case matters for one letter: the choice A is not the article a.
    return marks + len(
        re.findall(rf"(?<!\w){spelling}(?!\w)", plain_text(text), re.I if len(answer) > 1 else re.NOFLAG)
    )
