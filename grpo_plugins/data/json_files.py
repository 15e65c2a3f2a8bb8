"""Reads JSON and JSON Lines, in the layouts that people, pandas and `datasets` write."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TextIO

from grpo_plugins.data.columns import Column
from grpo_plugins.data.records import Record, numbered, record
from grpo_plugins.errors import DataError


class WrittenFloat(float):
    """A JSON number whose `str` is its spelling in the file, so that an answer of 2.50 keeps its digits."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is repeated")
    return values


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_object_without_repeats)


def parse_json(text: str, place: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        fix = r" In JSON, write each backslash twice: \\sqrt." if "escape" in error.msg else ""
        raise DataError(
            f"{place} is not valid JSON at {line}column {error.colno}, near {near!r}: {error.msg}.{fix}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{place} is not valid JSON: {error}.") from error


def json_records(file: TextIO, columns: Sequence[Column], unnamed: str | None, column_lists: bool) -> Iterator[Record]:
    """Read the rows of a JSON file.

    The content decides between JSON and JSON Lines: `datasets` and pandas write either under either name.
    """
    lines = [line.strip() for line in islice(filter(str.strip, file), 2)]
    file.seek(0)
    if not lines or (lines[0].startswith("{") and lines[0].endswith("}") and len(lines) > 1):
        return _line_records(file)
    document = parse_json(file.read(), "The file")
    if isinstance(document, dict):
        return numbered(_rows_of_object(document, columns, column_lists))
    if not isinstance(document, list):
        raise DataError("The file must hold a list of rows.")
    if unnamed and document and isinstance(document[0], int | float):
        return numbered({unnamed: value} for value in document)
    return numbered(document)


def _line_records(file: TextIO) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if line.strip():
            place = f"line {number}"
            yield record(place, parse_json(line.rstrip(), place))


def _rows_of_object(document: dict[str, Any], columns: Sequence[Column], column_lists: bool) -> list[Any]:
    parts = list(document.values())
    kinds = set(map(type, parts))
    if any(column.matches(document) for column in columns):
        if kinds == {dict}:  # pandas' default: each column maps a row's label to its value
            labels = dict.fromkeys(label for part in parts for label in part)
            return [{name: part.get(label) for name, part in document.items()} for label in labels]
        if kinds == {list} and column_lists:
            return _zipped(list(document), _transposed(parts))
        return [document]
    if kinds == {dict}:  # rows under their ids
        return parts
    if kinds == {list} and {"columns", "data"} <= set(document):  # pandas' orient="split"
        return _zipped(document["columns"], document["data"])
    tables = [part for part in parts if isinstance(part, list) and part]
    if len(tables) != 1:
        raise DataError(
            f"The file must hold one list of rows, but it is an object with {len(tables)} lists, "
            f"and none of its keys is a known column: {list(document)!r:.200}."
        )
    return tables[0]


def _transposed(lists: list[list[Any]]) -> list[list[Any]]:
    if len(set(map(len, lists))) > 1:
        raise DataError("The file holds a list for each column, but the lists differ in length.")
    return [list(cells) for cells in zip(*lists, strict=True)]


def _zipped(names: list[Any], rows: list[Any]) -> list[dict[str, Any]]:
    if not all(isinstance(cells, list) and len(cells) == len(names) for cells in rows):
        raise DataError(f"Each row must be a list of {len(names)} values, one for each column.")
    return [dict(zip(map(str, names), cells, strict=True)) for cells in rows]
