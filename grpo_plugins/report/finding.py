"""From the command's RUN arguments to the logs and evaluations that they mean."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from grpo_plugins.errors import DataError
from grpo_plugins.report.evaluations import EVAL_NAME
from grpo_plugins.report.runs import LOG_NAME, is_run_folder


def find_inputs(arguments: Iterable[str]) -> dict[Path, str | None]:
    """Each file once, in the order given, with the name that the user gave its arm."""
    spellings: dict[Path, Path] = {}
    names: dict[Path, str | None] = {}
    for argument in arguments:
        name, paths = _split_name(argument)
        files = [file for path in paths for file in _files_at(path)]
        if not files:
            raise DataError(f"{argument} holds no run: no {LOG_NAME} or {EVAL_NAME} under it, no .jsonl in it.")
        for file in files:
            file = spellings.setdefault(file.resolve(), file)
            if name and names.get(file) not in (None, name):
                raise DataError(f"{file} is in two arms, {names[file]} and {name}.")
            names[file] = name or names.get(file)
    return names


def _split_name(argument: str) -> tuple[str | None, list[Path]]:
    """Split NAME=PATH. Names and folders may both contain "=", so the longest ending that exists is the path."""
    for start in [0, *(place + 1 for place, letter in enumerate(argument) if letter == "=")]:
        path = os.path.expanduser(argument[start:])
        # A shell does not expand the pattern in NAME=runs/*.
        if paths := [path] if os.path.exists(path) else sorted(glob.glob(path)):
            return argument[:start].removesuffix("=").strip() or None, list(map(Path, paths))
    raise DataError(f"There is no file or folder {argument}. A run is PATH or NAME=PATH.")


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    try:
        found = list(_search(path, set()))
        if path / EVAL_NAME in found or any(file.name == LOG_NAME for file in found):
            return found
        return [*sorted(path.glob("*.jsonl")), *found]
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _search(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The logs of the run folders under `folder`, and the evaluations."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    if (folder / EVAL_NAME).exists():
        yield folder / EVAL_NAME
    elif is_run_folder(folder):
        yield folder / LOG_NAME
        yield from sorted([*folder.glob(f"*/{EVAL_NAME}"), *folder.glob(f"*/*/{EVAL_NAME}")])
    else:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _search(child, seen)
