"""Reads the numbers in a file's cells, as spreadsheets and scripts write them."""

import math
import re
from typing import Any
from unicodedata import normalize

from grpo_plugins.errors import DataError
from grpo_plugins.theory import MAX_TRIES

_BLANKS = {"", "na", "n/a", "#n/a", "#div/0!", "<na>", "none", "null"}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*")
_THOUSANDS_OR_DECIMALS = re.compile(r"\d+(\.\d{3}|,000)")


def number(value: Any, column: str) -> float:
    """Read a cell as a number, or as NaN if it is missing. A comma is a decimal comma."""
    try:
        return float(normalize("NFKC", value).replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError) as error:
        if value is None or (isinstance(value, str) and value.strip().casefold() in _BLANKS):
            return math.nan
        raise DataError(f"{column!r} must be a number, not {value!r:.40}.") from error


def count(value: Any, column: str, often_thousands: bool = False) -> float:
    """A whole number, or NaN for a missing value. With `often_thousands`, 2,000 is not taken for a padded 2."""
    if isinstance(value, str) and (grouped := _THOUSANDS.fullmatch(value.strip())):
        digits = grouped[0].replace(grouped[1], "")
        if _THOUSANDS_OR_DECIMALS.fullmatch(grouped[0]) and not (often_thousands and grouped[1] == ","):
            raise DataError(
                f"{column!r} is {grouped[0]}, which could be {digits} or {number(value, column):g}. "
                "Save counts without decimals and without a thousands separator."
            )
        value = digits
    found = number(value, column)
    if isinstance(value, bool) or not (math.isnan(found) or (found.is_integer() and 0 <= found <= MAX_TRIES)):
        raise DataError(f"{column!r} must be a whole number from 0 to {MAX_TRIES:,}, not {value!r:.40}.")
    return found


def rate(value: Any, column: str, percent: bool) -> float:
    """A share from 0 to 1, or NaN for a missing value."""
    signed = isinstance(value, str) and value.rstrip().endswith("%")
    found = number(value.rstrip()[:-1] if signed else value, column) / (100 if signed or percent else 1)
    if found < 0 or found > 1:
        could_be_other = 1 < found <= 100 and not (signed or percent)
        fix = " For percentages pass --percent; for counts, --right-column and --tries." if could_be_other else ""
        raise DataError(f"{column!r} must be from 0 to 1 (or 100%), not {value!r:.40}.{fix}")
    return found
