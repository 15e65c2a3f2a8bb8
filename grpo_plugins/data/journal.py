"""Saves each reply as it arrives, so that a killed `rephrase` resumes without asking for it again.

The file is JSON Lines: a header with the format version and what the replies depend on, then one line a reply.
"""

import fcntl
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

from grpo_plugins.endpoints import Reply
from grpo_plugins.errors import DataError

_VERSION_KEY = "grpo_plugins_journal"
_VERSION = 1


class Journal:
    def __init__(self, path: Path, file: BinaryIO, identity: dict[str, Any]) -> None:
        self._path = path
        self._file = file
        self._lock = Lock()
        self.replies: dict[int, list[Reply]] = defaultdict(list)
        header, end = self._read()
        if self.replies:
            if changed := [name for name in identity if header.get(name) != identity[name]]:
                was = ", ".join(name if name[0] != "-" else f"{name} (it was {header.get(name)})" for name in changed)
                raise self._unusable(f"was made with other {was}")
            file.truncate(end)
        else:
            file.truncate(0)  # Nothing was paid for, so a corrected command may start afresh.
            self._write([{_VERSION_KEY: _VERSION, **identity}])

    def append(self, replies: Iterable[tuple[int, Reply]]) -> None:
        self._write({"question": question, **reply._asdict()} for question, reply in replies)

    def _write(self, entries: Iterable[dict[str, Any]]) -> None:
        with self._lock:
            self._file.write("".join(json.dumps(entry) + "\n" for entry in entries).encode())
            self._file.flush()
        os.fsync(self._file.fileno())

    def _read(self) -> tuple[dict[str, Any], int]:
        """The header, and the offset after the last whole line: a kill may have torn the one after it."""
        self._file.seek(0)
        header: dict[str, Any] = {}
        end = 0
        for number, line in enumerate(self._file, 1):
            if number > 1 and not line.endswith(b"\n"):
                break
            try:
                entry = json.loads(line)
                if number > 1:
                    self.replies[entry["question"]].append(Reply(entry["text"], entry["cut_off"]))
                elif (header := entry)[_VERSION_KEY] != _VERSION:
                    raise self._unusable(f"has format version {header[_VERSION_KEY]}, and this is {_VERSION}")
            except (ValueError, KeyError, TypeError) as error:
                raise self._unusable(f"is damaged at line {number}, or is not a journal") from error
            end += len(line)
        return header, end

    def _unusable(self, reason: str) -> DataError:
        return DataError(f"{self._path} {reason}. Choose another --out, or delete that file to start again.")


@contextmanager
def open_journal(path: Path, identity: dict[str, Any]) -> Iterator[Journal]:
    """Open and lock a journal. `identity` is everything that the saved replies depend on."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield Journal(path, file, identity)
    except BlockingIOError as error:
        raise DataError(f"Another `rephrase` is writing {path}.") from error
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error}") from error
