"""Tells a table's prompts from the rows that only look like them: totals, averages and pandas' header."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from grpo_plugins.data.sources import Record
from grpo_plugins.errors import DataError

_TOTALS = "(?:sub-?)?totale?s?|gesamt(?:ergebnis)?|合计|总计|合計"
_STATISTICS = (
    r"sum|average|avg\.?|mean|median|overall|all|summary|count|min(?:imum)?|max(?:imum)?|std\.?|stdev|"
    "summe|mittelwert|durchschnitt|moyenne|somme|promedio|media|平均值?"
)
# As in "Total", "Algebra Total", "Mean solve rate:" and "Average (n = 500)".
_SUMMARY = re.compile(
    rf"(?:(?:[^\W\d_]+ )?(?P<total>{_TOTALS})|(?:overall |weighted )?(?:{_STATISTICS}))"
    r"(?: (?:of |for )?(?:all|prompts|problems|score|accuracy|(?:solve |pass )?rate))? ?(?:\(.*\))? ?:?",
    re.IGNORECASE,
)
_LONGEST_LABEL = 40
_ROWS_TO_JUDGE_BY = 1000


def without_summaries(records: Iterable[Record], notes: list[str]) -> Iterator[Record]:
    """Yield the rows that are not totals or averages, and add a note if any is left out."""
    suspects: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        label = _label(record)
        if len(label) <= _LONGEST_LABEL and _SUMMARY.fullmatch(label):
            suspects[label].append(record)
        else:
            yield record
    left_out = []
    for label, rows in suspects.items():
        # Many rows called "Average" are prompts on that topic, but each part of a table may have its "Total".
        if len(rows) == 1 or re.search(_TOTALS, label, re.IGNORECASE):
            left_out += [f"{label!r} ({row.place})" for row in rows]
        else:
            yield from rows
    if left_out:
        notes.append(f"Rows left out as summaries of the others: {len(left_out):,}, such as {left_out[0]}.")


def _label(record: Record) -> str:
    """The row's first cell of text."""
    for cell in record.values.values():
        if isinstance(cell, str) and (text := cell.strip(" *"))[:1].isalpha():
            return text
    return ""


def without_pandas_header(records: Iterable[Record], column: str) -> Iterator[Record]:
    """Leave pandas' header out of a bare list of numbers.

    It writes `0` above a Series that has no name, and each float with a point.
    """
    records = iter(records)
    head = list(islice(records, _ROWS_TO_JUDGE_BY))
    if head[0] != Record("line 1", {column: "0"}):
        return chain(head, records)
    cells = [str(record.values[column]).strip() for record in head[1:]]
    whole = [cell.isdecimal() for cell in cells]
    if any(whole) and not all(whole):
        return chain(head, records)
    if not any(whole) and any(cell.endswith(".0") for cell in cells):
        return chain(head[1:], records)
    raise DataError(
        "line 1: this 0 could be a prompt's value, or the header that pandas gives a Series. "
        "Make the first line a header, such as solve_rate or correct."
    )
