"""Reads and writes parquet: size limits, the format version, and writes that cannot lose a file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from grpo_plugins.data.records import BATCH_ROWS, check_size
from grpo_plugins.errors import DataError
from grpo_plugins.files import written_whole

FORMAT_KEY = b"grpo_plugins.format"
FORMAT_VERSION = b"1"


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            version = (file.schema_arrow.metadata or {}).get(FORMAT_KEY, FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise DataError(f"{path} has format version {version.decode()}. Upgrade grpo-plugins to read it.")
            yield file
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path} as parquet: {error}") from error


def check_parquet_size(path: Path, file: pq.ParquetFile, columns: list[str]) -> None:
    """Refuse a file past the limits. Only `columns` count, since the others are never read."""
    metadata = file.metadata
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(position) for group in groups for position in range(group.num_columns))
    prefixes = tuple(f"{name}." for name in columns)  # A nested column is stored as `name.field`.
    size = sum(chunk.total_uncompressed_size for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))
    check_size(str(path), size=size, rows=metadata.num_rows)


def check_outputs(paths: Iterable[Path], *, source: Path, force: bool) -> None:
    for path in paths:
        if path.suffix != ".parquet":
            raise DataError(f"--out must end in .parquet, or verl will not read it: {path}")
        if not path.exists():
            continue
        if source.exists() and path.samefile(source):
            raise DataError(f"{path} is the input. Choose another --out.")
        if not path.is_file():
            raise DataError(f"{path} is not a file. Choose another --out.")
        if not force:
            raise DataError(f"{path} exists. Choose another --out, or replace it with --force.")


def write_tables(tables: Mapping[Path, pa.Table], *, source: Path, force: bool) -> None:
    """Write each table to its path. No file is replaced until all are written."""
    try:
        with ExitStack() as files:
            for path, table in tables.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                metadata = {**(table.schema.metadata or {}), FORMAT_KEY: FORMAT_VERSION}
                file = files.enter_context(written_whole(path))
                pq.write_table(table.replace_schema_metadata(metadata), file, row_group_size=BATCH_ROWS)
                file.flush()
            # Callers check before their work too, but a file may have appeared since.
            check_outputs(tables, source=source, force=force)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error}") from error
