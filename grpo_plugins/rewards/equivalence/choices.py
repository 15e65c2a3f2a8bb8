"""Multiple choice: the options in a question, and the letter in an answer."""

import re
from collections import defaultdict

from grpo_plugins.rewards.equivalence.spelling import compact, tidy, unmarked

# (A), A), A. or A:, in any font.
_LABEL = re.compile(
    r"(?:\\(?:text|math)[a-z]* ?\{ ?|\*\*)?"
    r"(?:(?<!\b[a-zA-Z])(?P<opening>[(\uff08\[]) ?|(?<![-+=\w\\^_(/])(?<!\S [-+=] ))"  # but not f(a) or (x - a)
    r"(?:\\(?:text|math)[a-z]*\{)?"
    r"(?P<letter>[A-Ja-j])\}? ?(?P<closing>[)\uff09\]]|[.:\uff0e\u3001])(?:[.:]?(?:\\? |~)*(?:\}|\*\*)|[.:](?!\d))?"
)
_END_OF_OPTIONS = re.compile(
    r"\n|<\||(?:\.| ) (?=[A-Z][a-z']+ )| (?=(?:Put|Please|Let's|Think|Reason|Enter|Answer|Choose|Select) )"
)
# (B), B. or B) and whatever follows. A second letter or an "or" there makes it a hedge.
_CHOICE = re.compile(
    r"(?i:(?:«(?:the|correct|final)» )*«(?:option|choice|answer)»(?: «is»)?:? ?)?"
    r"(?:\( ?«?([A-J])»? ?\)[.:]?|«?([A-J])»?(?:[.:)]|$| (?=\(\d+\)$))|«([A-E])» (?=[-\d]))(.*)"
)
_SMALL_LETTER = re.compile(r"^\(?«?(?:[a-h]|[ij](?=»?\)))»?(?:\)|$)")
_ANOTHER_CHOICE = re.compile(r"(?<![a-zA-Z°])[A-HJ](?![a-zA-Z])|\([a-eI]\)|^ ?[a-e]$|(?i:\bor\b)|^ ?[,/+]")
# What follows the letter is then a remark about the option, and not its text.
_DENIAL = re.compile(
    r"(?i)\b(?:wrong|incorrect|eliminated|excluded|rejected|ruled out|maybe|perhaps|unsure|guess)\b"
    r"|^\W*(?:is|was|seems|looks|does|would|can|could|may|might|must|should|fails)(?:n'?t|not)?\b"
    r"(?! (?:be )?(?:the )?(?:correct|right|true|answer|best)\W*(?:answer|option|choice)?\W*$)"
    r"(?! (?:not )?(?:be determined|exist))"
    r"|\bnot (?:it|this|correct|right|the answer)\b"
)


def read_options(question: str) -> dict[str, str]:
    """The tidied text after each label of the longest run A, B, C, ... in one style; the last, if two are as long."""
    runs: dict[tuple, list[re.Match[str]]] = defaultdict(list)
    best: list[re.Match[str]] = []
    for label in _LABEL.finditer(question):
        run = runs[label["opening"], label["closing"], label["letter"].isupper()]
        position = ord(label["letter"].upper()) - ord("A")
        if position == 0:
            run.clear()
        if position == len(run):
            run.append(label)
            best = list(run) if len(run) >= max(len(best), 2) else best
    ends = [label.start() for label in best[1:]] + [len(question)]
    return {
        label["letter"].upper(): _option(question[label.end() : end]) for label, end in zip(best, ends, strict=False)
    }


def _option(text: str) -> str:
    text = _END_OF_OPTIONS.split(text.strip(), maxsplit=1)[0][:1000]
    if text.count("}") > text.count("{"):  # as after the label of \text{(A) 12}
        text = "".join(text.rsplit("}", 1))
    return tidy(text.rstrip("\\ "))


def with_capital_label(text: str) -> str:
    return _SMALL_LETTER.sub(lambda label: label[0].upper(), text)


def split_choice(text: str, options: dict[str, str]) -> tuple[str, str]:
    """The letter of an answer such as "(B) 48", and the rest. A hedge or a denial has no letter."""
    if options and (last := re.fullmatch(r"(.+) (\(«?[A-J]»?\))", text)):
        text = f"{last[2]} {last[1]}" if not _CHOICE.fullmatch(text) else text
    if not (choice := _CHOICE.fullmatch(text)):
        return "", text
    letter, rest = choice[1] or choice[2] or choice[3], choice[4].strip()
    doubtful = _ANOTHER_CHOICE.search(unmarked(choice[4])) or _DENIAL.search(unmarked(rest))
    return ("", text) if doubtful and compact(rest) != compact(options.get(letter, "")) else (letter, rest)


def several_letters(text: str) -> list[str]:
    """The letters of ACD, of "A, C and D" or of (A)(C), in order; none for anything else.

    A run that is not in alphabetical order is a word or a ranking.
    """
    text = unmarked(text)
    letters = re.findall("[A-J]", text)
    if len(letters) < 2 or not re.fullmatch(r"(?:[A-J(),; ]|and)+", text) or re.search(r"\([^)]*,", text):
        return []
    return [] if text.isalpha() and letters != sorted(set(letters)) else sorted(letters)
