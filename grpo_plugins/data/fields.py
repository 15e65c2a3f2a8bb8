"""Finds each value that `prepare` needs in a row, where published data sets put it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from grpo_plugins.data.cells import is_empty, structured
from grpo_plugins.data.columns import Column, plain_name, quoted
from grpo_plugins.errors import DataError

Value = TypeVar("Value")


class Ambiguous(DataError):
    """The file can be read in two ways, so skipping the rows that show it would not do."""


@dataclass(frozen=True)
class Field(Column):
    """A column that may be nested, as `extra_info.answer` is, or stand in a row under several names at once.

    In a row that has verl's `reward_model`, the name `in_verl` comes before all others. Of the names in
    `last_resort`, only the first that the row has counts.
    """

    in_verl: str = ""
    partial_beside: tuple[str, str] | None = None
    """A name, and another column beside which it holds only a part of the value and so does not count."""

    def named(self, name: str | None) -> "Field":
        """Return the field under the name that the user gave. The empty name switches an optional field off."""
        if name is None:
            return self
        return Field((name,) if name or self.required else (), self.option, required=bool(name) or self.required)

    def matches(self, header: Iterable[str]) -> list[str]:
        return [column for column, _ in self.locate(header)]

    def locate(self, header: Iterable[str]) -> list[tuple[str, list[str]]]:
        """Each column that holds the field, with the keys that lead to it inside that column."""
        header = list(header)
        verl_column, *keys = self.in_verl.split(".")
        if self.in_verl and "reward_model" in header and verl_column in header:
            return [(verl_column, keys)]
        if self.partial_beside and self.partial_beside[1] in map(plain_name, header):
            header = [column for column in header if plain_name(column) != self.partial_beside[0]]
        found = super().matches(header)
        for name in self.last_resort:
            if same := [column for column in found if plain_name(column) == name]:
                found = same
                break
        if len(self.names) == 1:
            outer, *keys = self.names[0].split(".")
            if self.names[0] in found:
                found = [name for name in found if name == self.names[0]]
            elif keys and not found:
                return [(name, keys) for name in header if plain_name(name) == plain_name(outer)]
        return [(name, []) for name in found]

    def check(self, header: list[str]) -> None:
        found = self.matches(header)
        if len(set(found)) < len(found) or not found:
            self.find(header)  # It names what is repeated or missing.


class Row:
    """One row of the input.

    `places` is what `Field.locate` gives for each role, which is the same for all rows with these columns.
    """

    def __init__(self, values: dict[str, Any], places: dict[str, list[tuple[str, list[str]]]]) -> None:
        self.values = values
        self._places = places

    def cells(self, role: str) -> dict[str, Any]:
        """The role's cells that are not empty, by column."""
        found = {}
        for column, keys in self._places[role]:
            value = self.values[column]
            for key in keys:
                value = structured(value)
                value = value.get(key) if isinstance(value, dict) else None
            if not is_empty(value):
                found[column] = value
        return found

    def read(self, role: str, convert: Callable[[Any], Value], option: str) -> Value:
        """Return the row's value for a role.

        Several columns may hold the value, as `problem` and `question` often do, if they agree.
        """
        cells = self.cells(role)
        first, *others = map(convert, cells.values() or [None])
        if any(other != first for other in others):
            raise Ambiguous(f"the columns {quoted(list(cells))} could each be the {role}, and differ. {option}.")
        return first
