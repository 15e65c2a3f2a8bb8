"""Reads `metrics.jsonl`, which is in verl's file-logger format: one {"step": ..., "data": {...}} on each line."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from grpo_plugins.errors import DataError

MAX_LINE_BYTES = 2**24
HELD_OUT = re.compile(r"val-core/(.*)/(acc|reward)/mean@\d+$", re.DOTALL)
"""verl's name for a validation score, with the data source and the measure."""


def read_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's step and metrics, in the order in which they were written."""
    try:
        with path.open("rb", buffering=2**20) as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES), b""), start=1):
                if len(line) == MAX_LINE_BYTES:
                    raise DataError(f"Line {number} of {path} is past the limit of {MAX_LINE_BYTES >> 20} MiB.")
                line = line.removeprefix(codecs.BOM_UTF8)
                if not line.strip():
                    continue
                try:
                    record = from_json(line, allow_inf_nan=True)  # Python's json writes NaN and Infinity
                except ValueError as error:
                    if not line.endswith(b"\n") and (number > 1 or line.startswith(b"{")):
                        return  # the run is still writing this line, or was killed in it
                    raise DataError(f"Line {number} of {path} is not JSON: {error}.") from None
                match record:
                    case {"step": int(step), "data": dict(data)} if step >= 0:
                        yield step, data
                    case _:
                        raise DataError(
                            f"Line {number} of {path} is not from verl's file logger, which writes a step and its data."
                        )
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def readable_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the records that can be read.

    A log that is missing, or that a full disk has spoiled, is no reason to stop a run.
    """
    with contextlib.suppress(DataError):
        yield from read_records(path)
