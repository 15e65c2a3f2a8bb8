"""Finds the math problems that no response could get right: the question needs a picture, or the answer is damaged."""

import re
from typing import Any

from grpo_plugins.data.cells import says_nothing
from grpo_plugins.errors import DataError
from grpo_plugins.rewards.references import accepted_forms, why_unanswerable

PICTURE_COLUMNS = ("picture", "image", "images", "img", "image_1", "image_path", "image_url", "figure", "diagram")
_NO_PICTURE = ("false", "no", "0", "[]")
# LaTeX, Markdown, HTML, a forum's tag or a path. Minerva marks the pictures that its problems can do without.
_PICTURE = re.compile(
    r"\\includegraphics(?![^\n]{0,200}\s*\\nonessentialimage)|!\[[^\]\n]{0,200}\]\([^)\s]{0,200}[./][a-z]|<img\s|\[img\b"
    r"|/[\w-]+\.(?:png|jpe?g|gif|svg)\b",
    re.IGNORECASE,
)
# Most questions have none of these, and a plain search is many times quicker than the pattern.
_SIGNS = ("\\includegraphics", "![", "img", ".png", ".jp", ".gif", ".svg")
# An operator at the end, unlike the signs of 0^+, Na+ and C++; or a fraction with one part.
_CUT_OFF = re.compile(
    r"(?:(?:[\d}) ]|[\d +-][a-z])[-+=/]|[\w})][=^_]|\w ?\\(?:times|cdot|div)|\\(?:[dt]?frac(?:\{[^{}]*\})?|sqrt))\Z"
)


def refuse_picture(question: str, cells: dict[str, Any]) -> None:
    """Refuse a question that needs a picture. `cells` are the row's picture columns."""
    places = [f"in the column {column!r}" for column, cell in cells.items() if _is_picture(cell)]
    if any(map(question.lower().__contains__, _SIGNS)) and (found := _PICTURE.search(question)):
        places.append(f"at {question[found.start() : found.start() + 40]!r}")
    if places:
        raise DataError(
            f"the question has a picture {places[0]}, which the model would not see. "
            "If the text is enough, pass --ignore-pictures."
        )


def _is_picture(cell: Any) -> bool:
    return bool(cell) and not says_nothing(cell) and not (isinstance(cell, str) and cell.strip().lower() in _NO_PICTURE)


def reference_flaw(reference: Any) -> str | None:
    """Why no right response would match this ground truth, or None if one would."""
    if isinstance(reference, str) and reference.isalnum():
        return None
    if reason := why_unanswerable(reference):
        return reason
    if all(map(_is_cut_off, accepted_forms(reference))):
        return f"The reference answer {reference!r:.80} is cut off."
    return None


def _is_cut_off(answer: str) -> bool:
    opened, closed = (sum(map(answer.count, brackets)) for brackets in ("([", ")]"))
    # The French [0, 1[ has an even number of brackets, and \right. closes one without showing it.
    unclosed = opened > closed and (opened + closed) % 2 == 1 and r"\right." not in answer
    return unclosed or answer.count(r"\begin{") != answer.count(r"\end{") or bool(_CUT_OFF.search(answer.strip("$ ")))
