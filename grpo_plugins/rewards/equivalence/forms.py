"""The forms that an answer can take, around single values."""

from dataclasses import dataclass

from grpo_plugins.rewards.equivalence.values import Value


@dataclass(frozen=True)
class Several:
    """Parts in any order: a list of solutions, a set or a union."""

    parts: list["Answer"]
    is_set: bool = False


@dataclass(frozen=True)
class Ordered:
    """Parts in a fixed order.

    `kind` is the brackets of a tuple or an interval, such as "(]", or ":" for a ratio or a time of day.
    """

    kind: str
    parts: list["Answer"]
    is_range: bool = False
    """Whether these parts came from an inequality, and so cannot be a point."""


@dataclass(frozen=True)
class Matrix:
    columns: int
    parts: list["Answer"]


@dataclass(frozen=True)
class Named:
    """A value with a name, such as x = 4.

    If it is also an equation between two formulas, `equation` holds that reading.
    """

    name: str
    value: "Answer"
    equation: "Relation | None" = None


@dataclass(frozen=True)
class Relation:
    sign: str
    left: Value
    right: Value


@dataclass(frozen=True)
class Restated:
    """One number in several forms, such as 1/3 = 0.33."""

    forms: list[Value]


Answer = Value | Several | Ordered | Matrix | Named | Relation | Restated
