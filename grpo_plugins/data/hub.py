"""Reads a data set through `datasets`: from the Hub, from a downloaded copy, or as `save_to_disk` left it."""

import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from grpo_plugins.data.columns import Column, names_to_read
from grpo_plugins.data.records import MAX_ROWS, Record, check_size, numbered
from grpo_plugins.errors import ConfigError, DataError, GrpoError, suggest


def hub_records(source: str, columns: Sequence[Column], subset: str | None, split: str | None) -> Iterator[Record]:
    try:
        splits = _open(source, columns, subset)
        if split is None:
            split = next(iter(splits)) if len(splits) == 1 else "train"
        for part in split.split("+"):
            yield from numbered(_rows(source, splits, part.strip()))
    except GrpoError:
        raise
    except Exception as error:  # `datasets` passes on the unrelated errors of its HTTP, file system and Arrow layers.
        raise DataError(f"{source} is not a file, and reading it as a Hub data set failed: {error}") from error


def _open(source: str, columns: Sequence[Column], subset: str | None) -> dict[str, Any]:
    if any(Path(source, name).is_file() for name in ("state.json", "dataset_dict.json")):
        if subset is not None:
            raise ConfigError(f"{source} was written by save_to_disk, and has no --subset.")
        saved = datasets.load_from_disk(source)
        return saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
    # Streamed, so that only the rows and columns that are used are downloaded.
    splits = datasets.load_dataset(source, subset, streaming=True)
    first = next(iter(splits.values()))
    options: dict[str, Any] = {}
    if first.info.builder_name == "parquet":
        options = {"columns": names_to_read(columns, first.column_names)}
    elif first.info.builder_name == "csv" and first.features is None:
        # Without declared types, pandas would read 007 as 7.0.
        header: dict[str, Any] = next(iter(first), {})
        options = {"features": datasets.Features({name: datasets.Value("string") for name in header})}
        options["keep_default_na"] = False
    return datasets.load_dataset(source, subset, streaming=True, **options) if options else splits


def _rows(source: str, splits: dict[str, Any], part: str) -> Iterator[dict[str, Any]]:
    """Return the rows of one part of a data set.

    `part` is a split's name, perhaps with a slice: `train[:1000]`, `train[-5%:]`.
    """
    name = part.partition("[")[0]
    if name not in splits:
        raise DataError(f"{source} has no split {name!r}. {suggest(name, splits)} Name it with --split.")
    rows = splits[name]
    if isinstance(rows, datasets.Dataset):
        length = len(rows)
    else:
        declared = (rows.info.splits or {}).get(name)
        length = declared.num_examples if declared else 0
    if part == name:
        check_size(source, rows=length)
        return iter(rows)
    if not length and ("%" in part or "-" in part):  # Only such a slice depends on the number of rows.
        length = sum(1 for _ in islice(rows, MAX_ROWS + 1))
        check_size(source, rows=length)
    (span,) = datasets.ReadInstruction.from_spec(part).to_absolute({name: length or sys.maxsize})
    return islice(rows, span.from_, span.to)
