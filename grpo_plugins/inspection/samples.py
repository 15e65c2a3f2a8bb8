"""The stored samples: in the run's `samples` folder, a file for each step with one group on each line."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from grpo_plugins.errors import DataError
from grpo_plugins.files import written_whole
from grpo_plugins.inspection.text import shortened

FORMAT_VERSION = 1
FOLDER = "samples"
LONGEST_TEXT, SHORTEST_TEXT = 16384, 256
"""The characters that `fitted` leaves of each text, at most and at least."""
_FILE = re.compile(r"step-(\d+)\.jsonl")

Kind = Literal["failed", "mixed", "tied", "muted", "dropped"]


class Turn(BaseModel):
    by: Literal["model", "environment"]
    text: str
    advantage: float | None = None


class Row(BaseModel):
    """One sample. An episode is one row, however many outputs it has."""

    number: int
    status: Literal["trained", "muted", "dropped", "failed"]
    why: str | None = None
    prompt: str | None = None
    """The row's prompt, where it is not the group's, as after a rewording."""
    turns: list[Turn] = []
    reward: float | None = None
    parts: dict[str, Any] = {}
    """The rest of the reward function's result."""
    advantage: float | None = None
    """The mean advantage of the trained tokens."""
    tokens: int = 0
    """How many tokens the model sampled."""
    truncated: bool = False

    def figures(self) -> str:
        known = [("reward", self.reward, ".4g"), ("advantage", self.advantage, "+.4g")]
        words = [f"{name} {value:{style}}" for name, value, style in known if value is not None]
        if self.tokens:
            words.append(f"{self.tokens:,} token{'s' * (self.tokens > 1)}{', cut off' * self.truncated}")
        return ", ".join(words)

    def turn_title(self, turn: Turn) -> str:
        """Return a turn's heading, which is empty if the response is all in one piece."""
        if len(self.turns) == 1:
            return ""
        differs = turn.advantage is not None and turn.advantage != self.advantage
        return f"{turn.by}, advantage {turn.advantage:+.4g}" if differs else turn.by


class Group(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    source: str
    kind: Kind
    prompt: str
    rows: list[Row]
    rows_left_out: int = 0

    def title(self) -> str:
        kinds = {"failed": "has failed rows", "mixed": "mixed rewards", "muted": "has muted or dropped rows"}
        left_out = f" and {self.rows_left_out:,} left out" if self.rows_left_out else ""
        rows = f"{len(self.rows)} response{'s' * (len(self.rows) != 1)}"
        return f"{self.source}: {kinds.get(self.kind, self.kind)}, {rows}{left_out}"

    def as_line(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode() + b"\n"

    def with_texts(self, edit: Callable[[str], str]) -> "Group":
        """A copy in which `edit` has been applied to every text."""

        def edited(value: Any) -> Any:
            if isinstance(value, dict):
                return {edit(name): edited(part) for name, part in value.items()}
            if isinstance(value, list):
                return [edited(part) for part in value]
            return edit(value) if isinstance(value, str) else value

        def edited_row(row: Row) -> Row:
            turns = [turn.model_copy(update={"text": edit(turn.text)}) for turn in row.turns]
            texts = {name: edited(getattr(row, name)) for name in ("why", "prompt", "parts")}
            return row.model_copy(update=texts | {"turns": turns})

        rows = [edited_row(row) for row in self.rows]
        return self.model_copy(update={"source": edit(self.source), "prompt": edit(self.prompt), "rows": rows})


def fitted(groups: Sequence[Group], most_bytes: int) -> list[Group]:
    """Cut groups down to a size.

    Texts are shortened first. Then the last groups go, and then the last rows of the only one left.
    """

    def size(groups: Iterable[Group]) -> int:
        return sum(len(group.as_line()) for group in groups)

    limit = LONGEST_TEXT
    while True:
        kept = [group.with_texts(partial(shortened, limit=limit)) for group in groups]
        if (needed := size(kept)) <= most_bytes or limit <= SHORTEST_TEXT:
            break
        limit = max(SHORTEST_TEXT, min(limit * 2 // 3, limit * most_bytes // needed))
    while kept and size(kept) > most_bytes:
        last = kept.pop()
        if not kept and (rows := len(last.rows) // 2):
            left_out = last.rows_left_out + len(last.rows) - rows
            kept = [last.model_copy(update={"rows": last.rows[:rows], "rows_left_out": left_out})]
    return kept


def write_step(run: Path, step: int, groups: Iterable[Group]) -> None:
    (run / FOLDER).mkdir(parents=True, exist_ok=True)
    with written_whole(run / FOLDER / f"step-{step:06d}.jsonl") as file:
        file.writelines(group.as_line() for group in groups)


def stored_steps(run: Path) -> dict[int, Path]:
    """Return the file of each stored step, in the order of the steps."""
    names = ((_FILE.fullmatch(path.name), path) for path in (run / FOLDER).glob("step-*.jsonl"))
    return dict(sorted((int(match[1]), path) for match, path in names if match))


def set_aside_after(run: Path, step: int) -> None:
    """Move the samples after `step` aside, since a run that resumes from there draws those steps again."""
    aside = run / FOLDER / f"superseded-{time.time_ns()}"
    for path in (path for number, path in stored_steps(run).items() if number > step):
        aside.mkdir(exist_ok=True)
        path.rename(aside / path.name)


def read_groups(path: Path) -> Iterator[Group]:
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    yield _parsed(line, f"Line {number} of {path}")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def _parsed(line: bytes, place: str) -> Group:
    try:
        record = from_json(line)
        match record:
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise DataError(f"{place} has format version {version}. Upgrade grpo-plugins to read it.")
        return Group.model_validate(record)
    except DataError:
        raise
    except ValueError as error:
        first = error.errors()[0] if isinstance(error, ValidationError) else None
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}" if first else error
        raise DataError(f"{place} is not a stored group ({cause}).") from None
