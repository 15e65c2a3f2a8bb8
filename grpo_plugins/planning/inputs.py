"""Tells the kinds of input apart by their first row, and reads them."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from grpo_plugins.data.records import MAX_ROWS, check_size
from grpo_plugins.data.sources import Record, read_file
from grpo_plugins.errors import DataError
from grpo_plugins.planning.dump import dump_columns, is_dump, read_dump
from grpo_plugins.planning.histogram import COUNTS, is_histogram, read_histogram
from grpo_plugins.planning.settings import PlanSettings
from grpo_plugins.planning.solve_rates import SolveRates
from grpo_plugins.planning.table import UNNAMED, read_table, table_columns


def read_solve_rates(path: Path, settings: PlanSettings) -> SolveRates:
    if path.is_dir():
        return read_dump(_limited(_folder_records(path, settings), path), settings)
    if not path.is_file():
        raise DataError(f"{path} is not a file or a folder.")
    table = table_columns(settings)
    columns = [*table.values(), COUNTS, *dump_columns(settings)]
    records = _limited(read_file(path, columns, narrow=True, unnamed=UNNAMED), path)
    head = list(islice(records, 2))
    if not head:
        raise DataError(f"{path} has no rows.")
    first, records = head[0].values, chain(head, records)
    if not (settings.rate_column or settings.right_column):
        # A dump may have `acc`, but a table that happens to have `score` and `input` has no `step`.
        if is_dump(first) and ("step" in first or not (table["rate"].matches(first) or table["right"].matches(first))):
            return read_dump(records, settings)
        if len(head) == 1 and is_histogram(first):
            return read_histogram(first, settings)
    lists = {name: first[name] for column in table.values() for name in column.matches(first)}
    lists = {name: cells for name, cells in lists.items() if isinstance(cells, list)}
    if len(head) == 1 and lists:  # one object, with a list for each column
        if len(set(map(len, lists.values()))) > 1:
            raise DataError(f"The lists {' and '.join(map(repr, lists))} differ in length.")
        rows = (dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))
        records = _limited((Record(f"entry {number}", first | row) for number, row in enumerate(rows, 1)), path)
    return read_table(list(first), records, settings)


def _folder_records(folder: Path, settings: PlanSettings) -> Iterator[Record]:
    files = sorted(folder.glob("*.jsonl"))
    if not files:
        raise DataError(f"{folder} has no .jsonl files. Name the folder given as trainer.rollout_data_dir.")
    # verl names each file for its step.
    if numbered := [file for file in files if file.stem.isdecimal()]:
        files = [file for file in numbered if settings.wants_step(int(file.stem))]
    for file in files:
        try:
            yield from (Record(f"{file}: {place}", row) for place, row in read_file(file, dump_columns(settings)))
        except DataError as error:
            raise DataError(f"{file}: {error}") from error


def _limited(records: Iterable[Record], source: Path) -> Iterator[Record]:
    for rows, record in enumerate(records, 1):
        if rows > MAX_ROWS:
            check_size(str(source), rows=rows)
        if record.values:
            yield record
