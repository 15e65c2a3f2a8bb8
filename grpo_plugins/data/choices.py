"""Puts a multiple-choice question's options into its prompt, and makes its answer an option's letter."""

import re
from string import ascii_uppercase
from typing import Any

from grpo_plugins.data.cells import as_text, is_empty, literal, number_text, structured
from grpo_plugins.data.fields import Ambiguous
from grpo_plugins.data.settings import AnswerIs
from grpo_plugins.errors import DataError

LETTER_COLUMNS = tuple(f"{prefix}{letter}" for prefix in ("", "option_", "choice_") for letter in "abcdefghij")
ASK_FOR_A_LETTER = "The answer is the letter of the right option."
_LABEL = re.compile(r"\(?([A-Za-z])\s?[).:]\s*")


class UnclearNumber(Ambiguous):
    """An answer that could be an option's text or its position. The other rows may show which."""


class NoSuchOption(DataError):
    """The answer is none of the row's options."""


def with_options(options: Any, answer: str, answer_is: AnswerIs | None) -> tuple[str, str]:
    """The text to put after the question, and the reference answer."""
    if isinstance(options, str) and options.lstrip().startswith("["):
        options = literal(options)
    elif isinstance(options, str):  # already laid out by the data set's authors
        return as_text(options, "list of options"), answer
    labels, texts = _labels_and_texts(options)
    if not 1 < len(texts) <= len(ascii_uppercase):
        raise DataError(f"the options must be a list of 2 to 26 texts, not {options!r:.60}.")
    lines = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False)]
    return "\n".join([*lines, ASK_FOR_A_LETTER]), _letters(answer, labels, texts, answer_is)


def is_letter(answer: str) -> bool:
    return bool(re.fullmatch(r"\(?[A-Ja-j][).]?", answer))


def as_letters(cell: Any) -> str:
    """The letters of options that a cell holds, such as `B` or `["A", "C"]`, and otherwise nothing."""
    cell = structured(cell)
    text = ", ".join(map(str, cell)) if isinstance(cell, list) else str(cell).strip()
    return text if is_letter(text) or re.fullmatch(r"[A-J](?:[, ]*[A-J])+", text) else ""


def without_label(answer: str, letter: str) -> str:
    """Remove an option's letter from the start of an answer: `B. 48` becomes 48, if the letter is B."""
    label = _LABEL.match(answer)
    return answer[label.end() :] if label and label[1] == letter else answer


def _labels_and_texts(options: Any) -> tuple[list[str], list[str]]:
    if isinstance(options, dict) and set(options) == {"label", "text"}:
        options = dict(zip(options["label"], options["text"], strict=False))
    elif isinstance(options, list) and all(isinstance(item, dict) and "text" in item for item in options):
        options = {item.get("label") or chr(ord("A") + position): item["text"] for position, item in enumerate(options)}
    if isinstance(options, dict):
        filled = {str(label).upper(): text for label, text in options.items() if not is_empty(text)}
        labels = sorted(filled, key=lambda label: (len(label), label))
        return labels, [_option_text(filled[label]) for label in labels]
    texts = list(map(_option_text, options)) if isinstance(options, list) else []
    labels = list(ascii_uppercase[: len(texts)])
    own_labels = [_LABEL.match(text) for text in texts]
    if [found and found[1].upper() for found in own_labels] == labels:
        texts = [_LABEL.sub("", text, count=1) for text in texts]
    return labels, texts


def _option_text(option: Any) -> str:
    """Return an option as text. Unlike an answer, an option may well be "None"."""
    return number_text(option) if type(option) in (int, float) else str(option).strip()


def _letters(answer: str, labels: list[str], texts: list[str], answer_is: AnswerIs | None) -> str:
    if answer_is in (AnswerIs.index_from_0, AnswerIs.index_from_1):
        first = 0 if answer_is == AnswerIs.index_from_0 else 1
        positions = [position for position in range(len(texts)) if answer == str(position + first)]
    elif answer_is is None and (labelled := _labelled(answer, labels, texts)):
        positions = labelled
    elif answer_is is None and answer.isdecimal() and len(answer) < 3 and int(answer) <= len(texts):
        raise UnclearNumber(
            f"the answer {answer} could be an option's text or its position. "
            f"Say which with --answer-is {', '.join(AnswerIs)}."
        )
    else:
        spellings = (answer, answer.lower(), answer.upper()) if answer in ("True", "False") else (answer,)
        positions = [position for position, text in enumerate(texts) if text.strip("$") in spellings][:1]
    if not positions:
        raise NoSuchOption(f"the answer {answer!r:.40} is none of the options. To leave them out: --options-column ''.")
    return "".join(ascii_uppercase[position] for position in positions)


def _labelled(answer: str, labels: list[str], texts: list[str]) -> list[int]:
    """The positions that `B`, `(b)`, `B. 48` or `A, C` name."""
    if (label := _LABEL.match(answer)) and answer[label.end() :] in ("", *texts):
        answer = label[1]
    if len(answer) == 1 and answer.upper() in labels:
        return [labels.index(answer.upper())]
    named = re.sub(r"[,\s]", "", answer)
    if answer not in texts and named.isalpha() and set(named) <= set(labels):
        return sorted(map(labels.index, set(named)))
    return []
