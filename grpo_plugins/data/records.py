"""The rows of an input: how every reader gives them, how many there may be, and a tally of findings about them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any, NamedTuple

from grpo_plugins.errors import DataError

MAX_BYTES = 2**31 - 1
MAX_ROWS = 5_000_000
BATCH_ROWS = 10_000
_FINDINGS_SHOWN = 5


class Record(NamedTuple):
    place: str
    values: dict[str, Any]


class TableRow(dict[str, Any]):
    """The values of a line of CSV or TSV. Its separator hints at what a comma in a number means."""

    separator: str


def record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise DataError(f"{place} is not an object with named columns: {str(value)[:60]!r}.")
    return Record(place, value)


def numbered(rows: Iterable[Any]) -> Iterator[Record]:
    return (record(f"row {number}", row) for number, row in enumerate(rows, 1))


def check_size(name: str, *, size: int = 0, rows: int = 0) -> None:
    if size > MAX_BYTES or rows > MAX_ROWS:
        raise DataError(
            f"{name} is past the limit of {MAX_ROWS:,} rows or {MAX_BYTES / 2**30:.0f} GiB uncompressed. "
            "Split it: verl takes a list of files, and a sample is enough to plan from."
        )


@dataclass
class Tally:
    """A tally counts findings, and keeps the first few to show."""

    title: str
    count: int = 0
    shown: list[str] = field(default_factory=list)

    def add(self, finding: str) -> None:
        self.count += 1
        if self.count <= _FINDINGS_SHOWN:
            self.shown.append(finding)

    def lines(self) -> list[str]:
        if not self.count:
            return []
        more = [f"  and {self.count - _FINDINGS_SHOWN:,} more"] if self.count > _FINDINGS_SHOWN else []
        return [f"{self.title}: {self.count:,}", *(indent(finding, "  ") for finding in self.shown), *more]
