"""Turns a cell into the text, list or mapping that its writer meant."""

import ast
import math
import re
import warnings
from decimal import Decimal
from typing import Any

import numpy as np

from grpo_plugins.data.json_files import parse_json
from grpo_plugins.errors import DataError

_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|[A-Z/0]+[!?])")
_NO_VALUE = re.compile(r"(?i:nan|n/a|n\.a\.|<na>|none|null|nil|tbd|todo|missing|unknown)\.?|NA|\\N|[-?\u2013\u2014]+")
# A list or mapping of texts, unlike the interval [1, 2] or the set {1, 2}.
_OPENS_STRUCTURE = re.compile(r"""\s*(?:\[\s*)?(?:[\[{]\s*['"]|\[\s*(?:\]\s*$|\{\s*\}|None|null))""")
_PYTHON_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")
# What JSON or Python makes of a LaTeX command whose backslash was not doubled: \theta becomes a tab and "heta".
_LOST_COMMAND = re.compile(
    r"[\a\b][a-z]+|\f(?:rac|orall|box|lat)|\v(?:ec|ar[a-z]+|dots|ert)"
    r"|\t(?:heta|imes|ext[a-z]*(?= ?\{)|frac|riangle(?= [A-Z]{3})|ilde)(?![a-z])"
    r"|\n(?:eq|abla|otin|mid|leq|geq)(?![a-z])|\r(?:ight[a-z]*|ho|angle|floor|ceil)(?![a-z])"
)
# These also begin ordinary lines, so they count only inside a formula.
_LOST_SHORT_COMMAND = re.compile(r"(?<![$\n])(?:\t(?:anh?|au|o|riangle)|\n(?:e|u|ot|eg)|\rm)(?![a-z])")
_CONTROL_CHARACTER = re.compile(r"[\a-\r]")


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def says_nothing(value: Any) -> bool:
    """Whether the value is empty, or a word such as NaN that stands in for one."""
    return is_empty(value) or (isinstance(value, str) and bool(_NO_VALUE.fullmatch(value.strip())))


def as_text(value: Any, what: str) -> str:
    """Return a cell as text. Raise DataError unless it is a number, or text that says something."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        value = number_text(value)
    if is_empty(value):
        raise DataError(f"the {what} is missing.")
    if not isinstance(value, str):
        raise DataError(f"the {what} must be text, not {value!r:.60}.")
    if _CONTROL_CHARACTER.search(value) and (lost := _lost_command(value)):
        command = repr(lost)[1:-1].replace("x07", "a").replace("x08", "b").replace("x0b", "v").replace("x0c", "f")
        raise DataError(
            f"the {what} has a control character where {command} was meant. In JSON, write each backslash twice."
        )
    text = value.strip()
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise DataError(f"the {what} is the spreadsheet error {text}.")
    if _NO_VALUE.fullmatch(text):
        raise DataError(f"the {what} is missing: {text!r} stands in for it.")
    return text


def number_text(number: int | float | Decimal) -> str:
    if isinstance(number, float) and not math.isfinite(number):
        return ""
    text = str(number)
    # A float32 arrives widened: 1234.56 as 1234.56005859375.
    if type(number) is float and len(text) > 12 and not text.endswith(".0") and abs(number) < 1e38:
        narrow = np.float32(number)
        text = str(narrow) if float(narrow) == number else text
    return text.upper()  # LaTeX would read the e of 1e-07 as Euler's number.


def _lost_command(text: str) -> str | None:
    if found := _LOST_COMMAND.search(text):
        return found[0]
    # Splitting at dollar signs leaves the formulas at the odd positions. A few words with none may be a bare formula.
    formulas = [text] if len(text) < 20 and "$" not in text else text.split("$")[1:-1:2]
    return next((found[0] for found in map(_LOST_SHORT_COMMAND.search, formulas) if found), None)


def structured(value: Any) -> Any:
    """The list or mapping that a text spells in JSON or Python, as pandas saves them. Other values stay as they are."""
    if not isinstance(value, str) or not _OPENS_STRUCTURE.match(value):
        return value
    return literal(value)


def literal(text: str) -> Any:
    """What the text spells in JSON or Python, or else the text itself."""
    try:
        return parse_json(text, "The cell")
    except DataError:
        pass
    # NumPy prints no commas between items, and Python would join two such texts into one.
    with_commas = _PYTHON_ITEM.sub(lambda item: f"{item[1]}," if item[2] else item[1], text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # about an unknown escape, which is kept as written
            return ast.literal_eval(with_commas)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
