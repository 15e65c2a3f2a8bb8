"""Finds the columns that a task needs, whatever their letter case and spacing."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from grpo_plugins.errors import DataError


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@dataclass(frozen=True)
class Column:
    """A column known by any of `names`, or failing those by `last_resort`. `option` lets the user name it."""

    names: tuple[str, ...]
    option: str | None = None
    last_resort: tuple[str, ...] = ()
    required: bool = True

    def named(self, name: str | None) -> "Column":
        return self if name is None else Column((name,), self.option)

    def matches(self, header: Iterable[str]) -> list[str]:
        header = list(header)
        for names in (self.names, self.last_resort):
            wanted = {plain_name(name) for name in names}
            if found := [name for name in header if plain_name(name) in wanted]:
                return found
        return []

    def find(self, header: Iterable[str]) -> str | None:
        header = list(header)
        found = self.matches(header)
        if len(found) > 1 and len(self.names) == 1 and self.names[0] in found:
            found = [name for name in found if name == self.names[0]]
        if len(found) > 1:
            fix = f"Choose with {self.option}" if self.option and len(set(found)) > 1 else "Rename one"
            raise DataError(f"The columns {quoted(found)} could each be the {self.names[0]}. {fix}.")
        if not found and self.required:
            fix = f" Name it with {self.option}." if self.option else ""
            wanted = " or ".join(self.names + self.last_resort)
            raise DataError(f"No column is called {wanted}; the columns are {quoted(header)}.{fix}")
        return found[0] if found else None

    def check(self, header: list[str]) -> None:
        """Refuse a table's header that lacks this column or repeats it. A repeated name would vanish in a record."""
        self.find(header)


def names_to_read(columns: Sequence[Column], header: list[str]) -> list[str]:
    """Return the header's names that match `columns`.

    If one is missing, return all, so that the error can list them.
    """
    found = {column: column.matches(header) for column in columns}
    names = list(dict.fromkeys(name for matches in found.values() for name in matches))
    complete = names and all(matches or not column.required for column, matches in found.items())
    return names if complete else header


def quoted(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30])
