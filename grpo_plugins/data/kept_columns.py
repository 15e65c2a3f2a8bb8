"""The input's columns that `prepare` carries along, into `extra_info`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from grpo_plugins.data.cells import structured
from grpo_plugins.data.fields import Field, Row
from grpo_plugins.data.records import TableRow
from grpo_plugins.errors import ConfigError, DataError

_TAKEN = ("index", "question")


class KeptColumns:
    """The columns to carry along.

    A column's type is known only once every row is read, so the values wait here until then.
    """

    def __init__(self, required: Sequence[str], optional: Sequence[str]) -> None:
        self.fields: dict[str, Field] = {}
        self._values: dict[str, list[Any]] = {}
        self._from_table = False
        for column in dict.fromkeys([*required, *optional]):
            name = column.rpartition(".")[2]
            if name in _TAKEN or name in self._values:
                raise ConfigError(f"--keep {column}: extra_info already has a field called {name}. Rename the column.")
            self.fields[f"kept {name}"] = Field((column,), required=column in required)
            self._values[name] = []

    def of(self, row: Row) -> list[Any]:
        self._from_table = isinstance(row.values, TableRow)
        return [next(iter(row.cells(role).values()), None) for role in self.fields]

    def add(self, cells: list[Any]) -> None:
        for values, cell in zip(self._values.values(), cells, strict=True):
            values.append(cell)

    def joined_to(self, batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
        kept = {
            name: self._column(name, values)
            for field, (name, values) in zip(self.fields.values(), self._values.items(), strict=True)
            if field.required or any(value is not None for value in values)
        }
        joined, start = [], 0
        for batch in batches:
            extra = batch["extra_info"]
            fields = [*extra.flatten(), *(column.slice(start, len(batch)) for column in kept.values())]
            extra = pa.StructArray.from_arrays(fields, [*_TAKEN, *kept])
            joined.append(batch.set_column(batch.schema.get_field_index("extra_info"), "extra_info", extra))
            start += len(batch)
        return joined

    def _column(self, name: str, values: list[Any]) -> pa.Array:
        if self._from_table:  # Its cells are all text, though they may spell numbers or lists.
            for read in (json.loads, structured):
                with suppress(ValueError, OverflowError, pa.ArrowException):
                    return pa.array([value and read(value) for value in values])
        try:
            return pa.array(values)
        except (OverflowError, UnicodeError, pa.ArrowException) as error:
            raise DataError(f"The column {name!r} cannot be kept, as its values are not of one type: {error}") from None
