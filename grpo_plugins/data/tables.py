"""Reads CSV and TSV, with whatever separator and title rows a spreadsheet gave them."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import TextIO

from grpo_plugins.data.columns import Column
from grpo_plugins.data.records import MAX_BYTES, Record, TableRow
from grpo_plugins.errors import DataError

_NUMBER = re.compile(r"\s*[-+]?\.?\d[\d.eE+-]*\s*%?\s*")
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_ROWS = 50


def table_records(file: TextIO, columns: Sequence[Column], unnamed: str | None) -> Iterator[Record]:
    csv.field_size_limit(MAX_BYTES)
    separator, header_end, header = _find_header(file, columns)
    if unnamed and len(header) == 1 and _NUMBER.fullmatch(header[0]):
        header_end, header = header_end - 1, [unnamed]
    for column in columns:
        column.check(header)
    width = max(position for position, name in enumerate(header, 1) if name.strip())
    names = header[:width]
    file.seek(0)
    for line, cells in _rows(islice(file, header_end, None), header_end + 1, separator, width):
        if cells == header or not any(map(str.strip, cells)):
            continue
        if len(cells) > width and any(map(str.strip, cells[width:])):
            raise DataError(
                f"line {line} has {len(cells)} cells and the header has {width}. "
                f"Put double quotes around a value that contains {separator!r}."
            )
        values = TableRow(zip_longest(names, cells[:width]))
        values.separator = separator
        yield Record(f"line {line}", values)


def _rows(lines: Iterator[str], number: int, separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the number of its first line.

    Spreadsheets quote TSV as they do CSV, but scripts often join cells with tabs, and then a quotation mark is just
    text. So a line with all its tabs is a row of its own if CSV's rules fail on it, or join it to other such lines.
    """
    taken: list[str] = []
    put_back: deque[str] = deque()

    def next_line() -> str:
        taken.append(put_back.popleft() if put_back else next(lines, ""))
        return taken[-1]

    def is_whole(line: str) -> bool:
        return separator == "\t" and line.count("\t") >= width - 1

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(iter(next_line, ""), delimiter=separator, skipinitialspace=True, strict=True))
            unquoted = len(taken) > 1 and is_whole(taken[0]) and is_whole(taken[-1])
        except StopIteration:
            return
        except csv.Error as error:
            if not is_whole(taken[0]):
                raise DataError(f"line {number} has a misplaced or unclosed double quote ({error}).") from error
            unquoted = True
        if unquoted:
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0].rstrip("\n").split("\t")
        yield number, cells
        number += len(taken)


def _find_header(file: TextIO, columns: Sequence[Column]) -> tuple[str, int, list[str]]:
    """The separator, last line and cells of the row that names most of the columns.

    Among equals, it is the first row with several cells.
    """
    candidates: list[tuple[str, int, list[str]]] = []
    for separator in _SEPARATORS:
        file.seek(0)
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):
            for cells in islice(reader, _HEADER_SEARCH_ROWS):
                if any(cell.strip() for cell in cells):
                    candidates.append((separator, reader.line_num, cells))
    if not candidates:
        raise DataError("The file is empty.")

    def likeness(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int]:
        _, line, cells = candidate
        return sum(bool(column.matches(cells)) for column in columns), len(cells) > 1, -line

    return max(candidates, key=likeness)
