"""Reads a file or a Hub data set as a stream of records. Nothing that was text becomes a number."""

import codecs
import io
import lzma
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from grpo_plugins.data.columns import Column, names_to_read
from grpo_plugins.data.json_files import json_records
from grpo_plugins.data.records import BATCH_ROWS, Record, check_size, numbered
from grpo_plugins.data.tables import table_records
from grpo_plugins.errors import ConfigError, DataError
from grpo_plugins.extras import require_extra

_TABLES = (".csv", ".tsv")
_TEXT = (".jsonl", ".ndjson", ".json", *_TABLES)
_COMPRESSED = (".gz", ".bz2", ".xz")
_MOST_BYTES_IN_ANY_ENCODING = 32 * 2**20
"""The size up to which a file's encoding is detected. A larger file is streamed, and must be UTF-8."""
_CHUNK_BYTES = 2**20
_LIST_OF_OBJECTS = re.compile(rb'(?:\xef\xbb\xbf)?\s*\[\s*(\{\s*"[^"]*")')
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Nearly any bytes are valid Windows-1252. Other scripts come out as runs of accents, and damaged UTF-8 as Ã© or â€.
_NOT_WESTERN = re.compile("[^\0-\x7f\xa0]{4}|[ÂÃ][\x80-\xbf]|â[€ˆ‰]")  # noqa: RUF001


def read_records(source: str, columns: Sequence[Column], subset: str | None, split: str | None) -> Iterator[Record]:
    """The rows of a file, of a Hub data set, or of a folder that holds one."""
    path = Path(source)
    named_as_file = path.suffix.lower() in (*_TEXT, *_COMPRESSED, ".parquet")
    if path.is_dir() or (not path.exists() and not named_as_file and _HUB_NAME.fullmatch(source)):
        require_extra("data", "datasets")
        from grpo_plugins.data.hub import hub_records

        return hub_records(source, columns, subset, split)
    if not path.is_file():
        raise DataError(f"{source} is not a file, nor a Hub data set's name (owner/name).")
    if subset is not None or split is not None:
        raise ConfigError(f"--subset and --split are for Hub data sets, and {source} is a file.")
    return read_file(path, columns, narrow=True, column_lists=True)


def read_file(
    path: Path,
    columns: Sequence[Column],
    *,
    narrow: bool = False,
    unnamed: str | None = None,
    column_lists: bool = False,
) -> Iterator[Record]:
    """Yield a file's rows.

    `columns` tells a row or a header from what surrounds it, and with `narrow` the others may be left unread.

    A bare list of numbers is read as one column called `unnamed`, if that is given. With `column_lists`, a JSON
    object that holds only lists is a table with a list for each column; without, it is one row.
    """
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from numbered(_parquet_rows(path, columns if narrow else ()))
        return
    if suffix in _COMPRESSED:
        suffix = Path(path.stem).suffix.lower()
    if suffix not in _TEXT:
        raise DataError(
            f"Cannot read {path}: its name must end in one of .parquet, {', '.join(_TEXT)}. "
            f"Text may be compressed as {', '.join(_COMPRESSED)}."
        )
    import fsspec

    try:
        check_size(str(path), size=path.stat().st_size)
        with fsspec.filesystem("file").open(path.absolute(), compression="infer") as content:
            _measure(content, path, suffix in _TABLES)
            file = _as_text(content, path)
            if suffix in _TABLES:
                yield from table_records(file, columns, unnamed)
            else:
                yield from json_records(file, columns, unnamed, column_lists)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"Cannot read {path}: {error}.") from error


def _measure(content: BinaryIO, path: Path, is_table: bool) -> None:
    """Refuses a file past the limits in the time that unpacking takes. Parsing it would take many times as long."""
    size = rows = quotes = 0
    row_opening = b"\n{"
    while chunk := content.read(_CHUNK_BYTES):
        if not size and (first_key := _LIST_OF_OBJECTS.match(chunk)):
            row_opening = first_key[1]
        if is_table:  # A line break between quotation marks is part of a cell.
            rows += b"".join(chunk.split(b'"')[quotes % 2 :: 2]).count(b"\n")
            quotes += chunk.count(b'"')
        else:
            rows += chunk.count(row_opening)
        size += len(chunk)
        check_size(str(path), size=size, rows=rows - is_table)  # The header is no row.
    content.seek(0)


def _as_text(content: BinaryIO, path: Path) -> TextIO:
    from bs4 import UnicodeDammit

    start = content.read(_MOST_BYTES_IN_ANY_ENCODING + 1)
    if len(start) > _MOST_BYTES_IN_ANY_ENCODING:
        content.seek(0)
        return io.TextIOWrapper(content, "utf-8-sig")
    if not start.removeprefix(codecs.BOM_UTF8):
        raise DataError(f"{path} has no rows: the file is empty.")
    # It follows a byte order mark, and otherwise tries these in order. Statistical detectors misread UTF-8 formulas.
    found = UnicodeDammit(start, user_encodings=["utf-8", "windows-1252"])
    text, encoding = found.unicode_markup or "", found.original_encoding or ""
    western = encoding == "windows-1252" and not _NOT_WESTERN.search(text)
    if found.contains_replacement_characters or not (western or encoding.startswith("utf")):
        raise DataError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return io.StringIO(text, newline=None)


def _parquet_rows(path: Path, columns: Sequence[Column]) -> Iterator[dict[str, Any]]:
    require_extra("data", "pyarrow")
    from grpo_plugins.data.parquet import check_parquet_size, open_parquet

    with open_parquet(path) as parquet:
        names = names_to_read(columns, parquet.schema_arrow.names)
        check_parquet_size(path, parquet, names)
        for batch in parquet.iter_batches(BATCH_ROWS, columns=names):
            yield from batch.to_pylist()
