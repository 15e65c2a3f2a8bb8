"""Finds and reads the data files that verl is going to load."""

import glob
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet
from omegaconf import DictConfig

from grpo_plugins.core.sources import source_finder, sources_of
from grpo_plugins.errors import ConfigError, DataError, raise_all
from grpo_plugins.hosts.verl.settings import get

VERLS_VAL_FILES = "~/data/rlhf/gsm8k/test.parquet"


class DataFile:
    def __init__(self, path: str, source: str | None = None) -> None:
        """Open a file. `source` is the one of the run's `sources` that names it."""
        self.path, self.source = path, source
        try:
            if path.endswith(".parquet"):
                self._source = pyarrow.parquet.ParquetFile(path)
                self.schema, self.length = self._source.schema_arrow, self._source.metadata.num_rows
            else:
                self._source = _json_table(path)
                self.schema, self.length = self._source.schema, len(self._source)
        except Exception as error:
            raise DataError(f"Cannot read {path}: {error.__cause__ or error}") from None

    def fields_of(self, column: str) -> set[str]:
        """The keys of a column of mappings, in its first row."""
        value = self.first_row.get(column)
        return set(value) if isinstance(value, dict) else set()

    @cached_property
    def first_row(self) -> dict[str, Any]:
        return next(self.rows(self.schema.names, 1), {})

    def first_of_each(self, column: str, most: int) -> dict[int, dict[str, Any]]:
        """Return the first row with each value of a text column, by row number, for at most `most` values."""
        firsts: dict[str, int] = {}
        rows = self.rows([column]) if column in self.schema.names else [{column: None}]
        for number, row in enumerate(rows):
            firsts.setdefault(str(row[column]), number)
            if len(firsts) == most:
                break
        found, start = dict[int, dict[str, Any]](), 0
        for batch in self._batches(self.schema.names, 1024):
            here = [number for number in firsts.values() if start <= number < start + len(batch)]
            found |= {number: batch.slice(number - start, 1).to_pylist()[0] for number in here}
            start += len(batch)
            if len(found) == len(firsts):
                break
        return found

    def rows(self, columns: Sequence[str], batch_size: int = 4096) -> Iterator[dict[str, Any]]:
        """Yield each row, with those of `columns` that the file has."""
        for batch in self._batches([column for column in columns if column in self.schema.names], batch_size):
            yield from batch.to_pylist()

    def _batches(self, columns: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        try:
            if isinstance(self._source, pa.Table):
                yield from self._source.select(columns).to_batches(size)
            else:
                yield from self._source.iter_batches(size, columns=columns)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"Cannot read {self.path}: {error}") from None


def _json_table(path: str) -> Any:
    """Read a JSON file through verl's own reader, which takes both lines and one array."""
    import datasets

    if not os.path.getsize(path):
        raise DataError("it is empty.")
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as cache:
        return datasets.Dataset.from_json(glob.escape(path), cache_dir=cache, keep_in_memory=True).data.table


@dataclass
class Split:
    key: str
    files: list[DataFile]
    elsewhere: list[str]
    """Named files that cannot be read from this machine."""

    @property
    def training(self) -> bool:
        return self.key == "data.train_files"


def find_splits(config: DictConfig, must_be_here: bool) -> list[Split]:
    """Return the training and validation files, or none under a custom data set class, which may read anything."""
    if get(config, "data.custom_cls.path"):
        return []
    found, problems, source_of = [], [], source_finder(sources_of(config))
    for key in ("data.train_files", "data.val_files"):
        named = get(config, key)
        if not named:
            raise ConfigError(f"{key} is not set. `grpo-plugins prepare` makes the files.")
        here, elsewhere = [], []
        for name in map(str, [named] if isinstance(named, str) else named):
            path = os.path.expanduser(name)
            matches = [path] if os.path.isfile(path) else sorted(glob.glob(path, recursive=True))
            here += [(match, source_of(name)) for match in matches]
            if not name.endswith((".parquet", ".json", ".jsonl")):
                problems.append(f"{key}: verl reads only .parquet, .json and .jsonl files, not {name}.")
            elif not matches and must_be_here and name == VERLS_VAL_FILES:
                problems.append(f"Set {key}: there is no file {name}, which is verl's default.")
            elif not matches and must_be_here and "://" not in name:
                problems.append(f"{key}: there is no file {name}.")
            elif not matches:
                elsewhere.append(name)
        found.append((key, here, elsewhere))
    raise_all(problems)
    return [Split(key, [DataFile(*file) for file in here], elsewhere) for key, here, elsewhere in found]
