"""Counts findings and keeps the first few to show."""

from dataclasses import dataclass, field
from textwrap import indent

_SHOWN = 5


@dataclass
class Tally:
    title: str
    count: int = 0
    shown: list[str] = field(default_factory=list)

    def add(self, finding: str) -> None:
        self.count += 1
        if self.count <= _SHOWN:
            self.shown.append(finding)

    def lines(self) -> list[str]:
        if not self.count:
            return []
        more = [f"  and {self.count - _SHOWN:,} more"] if self.count > _SHOWN else []
        return [f"{self.title}: {self.count:,}", *(indent(finding, "  ") for finding in self.shown), *more]
