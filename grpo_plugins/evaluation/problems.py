"""Gathers the problems of several prepared or raw files into the one file that verl generates from."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from grpo_plugins.data.columns import Column
from grpo_plugins.data.instructions import other_format_asked
from grpo_plugins.data.overlap import Problem, overlap_lines
from grpo_plugins.data.prepare import convert
from grpo_plugins.data.records import Tally
from grpo_plugins.data.settings import MATH_INSTRUCTION, PrepareSettings, Task
from grpo_plugins.data.sources import read_file
from grpo_plugins.data.tasks import USUAL_NAMES
from grpo_plugins.data.unanswerable import reference_flaw
from grpo_plugins.errors import ConfigError, DataError
from grpo_plugins.evaluation.wording import Wording, wording_of

SOURCE_COLUMN = "eval_source"
"""The column that names a row's source in the results.

`data_source` stays as it is, since reward functions choose their rule by it.
"""
_HEADER = [Column((name,), required=False) for name in USUAL_NAMES]
_SPLIT_NAMES = ("test", "train", "val", "validation", "dev", "data")
_OUR_COLUMNS = ("data_source", "prompt", "reward_model", "images", "videos", "audios", "agent_name")
_ROW_NUMBER = re.compile(r"|index|idx|level_0|__index_level_\d+__|Unnamed: \d+")
_ID = re.compile(
    rf"{_ROW_NUMBER.pattern}|(?:\w+_)?(?:id|idx|index|uu?id|repeat|copy|sample|rollout|trial|attempt|run)",
    re.IGNORECASE,
)
Rows = list[dict[str, Any]]
WordingFor = Callable[[Task | None], Wording]
"""Gives the wording for a reward's task. It is called only if a file has to be converted."""
DEFAULT_WORDING: WordingFor = partial(wording_of, ())


def task_of(path: Path) -> Task:
    """Return a file's task, judged by its first row."""
    return _task_of_row(_first_row(path))


def data_source_of(path: Path) -> Any:
    return _first_row(path).get("data_source")


def _task_of_row(row: dict[str, Any]) -> Task:
    return Task.constraints if "instruction_id" in str(row) else Task.math


def read_problems(
    files: Sequence[Path], task: Task | None, wording_for: WordingFor = DEFAULT_WORDING
) -> tuple[pa.Table, list[str]]:
    """The problems, and notes on how they were read. `task` is None under a reward function that is not ours."""
    notes: list[str] = []
    by_file = {
        path: _distinct(_read(path, task, wording_for, notes), path, task, notes) for path in dict.fromkeys(files)
    }
    files_with = Counter(source for rows in by_file.values() for source in {row["data_source"] for row in rows})
    short_names = Counter(map(_short_name, by_file))
    problems = []
    owners: dict[str, Path] = {}
    for path, rows in by_file.items():
        name = _short_name(path) if short_names[_short_name(path)] == 1 else str(path)
        several = len({row["data_source"] for row in rows}) > 1
        for row in rows:
            source = row["data_source"]
            if source is None or files_with[source] > 1:
                source = f"{name}/{source}" if several else name
            if owners.setdefault(source, path) != path:
                raise ConfigError(f"{owners[source]} and {path} would both be reported as {source!r}. Rename one.")
            problems.append(row | {SOURCE_COLUMN: source, "data_source": row["data_source"] or str(task or name)})
    try:
        return pa.Table.from_struct_array(pa.array(problems)), notes
    except pa.ArrowException as error:
        raise DataError(f"The files' columns hold different types ({error}). Evaluate them one at a time.") from None


def _short_name(path: Path) -> str:
    """Return a benchmark's name: aime24 for aime24.jsonl.gz, and also for aime24/test-00000-of-00001.parquet."""
    path = path.absolute()
    if path.suffix.lower() in (".gz", ".bz2", ".xz"):
        path = path.with_suffix("")
    for name in (path.stem, *(folder.name for folder in path.parents[:2])):
        if name and name.partition("-0")[0].lower() not in _SPLIT_NAMES:
            return name
    return path.stem


def _read(path: Path, task: Task | None, wording_for: WordingFor, notes: list[str]) -> Rows:
    """Return a file's problems.

    A file in verl's format keeps its prompts, as in training, unless our reward could not score the responses.
    """
    first = _first_row(path)
    held = _task_of_row(first)
    if task and held != task:
        raise DataError(
            f"{path} holds {held} data, but the reward is for {task}. Evaluate it on its own, with --task {held}."
        )
    try:
        if not isinstance(first.get("prompt"), list) or not isinstance(first.get("reward_model"), dict):
            return _prepared(path, held, wording_for(task), notes)
        rows = [{"data_source": None, **record.values} for record in read_file(path, _HEADER, column_lists=True)]
        if task and not all(_suits(row, task) for row in rows):
            wording = wording_for(task)
            # Only an instruction replaces the file's request for an answer that our reward cannot read.
            if task == Task.math and not wording.instruction:
                wording = Wording(MATH_INSTRUCTION, wording.system_prompt, is_the_runs=False)
            return _prepared(path, held, wording, notes)
        if task == Task.math:
            rows = _answerable(rows, path, notes)
    except DataError as error:
        raise DataError(
            f"{path}: {error}\nThe options for reading a file belong to `prepare`, so run that first."
        ) from None
    return [_for_our_reward(row, index) for index, row in enumerate(rows)] if task else rows


def _first_row(path: Path) -> dict[str, Any]:
    try:
        return next((record.values for record in read_file(path, _HEADER, column_lists=True)), {})
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def _suits(row: dict[str, Any], task: Task) -> bool:
    truth = (row.get("reward_model") or {}).get("ground_truth")
    if task == Task.constraints:
        return isinstance(truth, str) and "instruction_id_list" in truth
    return isinstance(truth, str | None) and not other_format_asked(row.get("prompt"))


def _prepared(path: Path, held: Task, wording: Wording, notes: list[str]) -> Rows:
    """Read a file as `prepare` would. `held` is the kind of data in the file."""
    if held == Task.constraints:
        wording = replace(wording, instruction="")
    settings = PrepareSettings(
        task=held,
        instruction=wording.instruction if held == Task.math else None,
        system_prompt=wording.system_prompt,
        skip_bad_rows=True,
        keep_repeats=True,
    )
    conversion, batches = convert(str(path), settings)
    rows = pa.Table.from_batches(batches).to_pylist()
    _refuse_if_most(conversion.unusable, len(rows))
    notes += _about(path, [*conversion.how_read(), wording.note])
    # The task's name says only that the row had no source of its own.
    return [row | {"data_source": None} if row["data_source"] == settings.task else row for row in rows]


def _answerable(rows: Rows, path: Path, notes: list[str]) -> Rows:
    kept, flawed = [], Tally("Unusable rows, left out")
    for number, row in enumerate(rows, 1):
        if flaw := reference_flaw((row.get("reward_model") or {}).get("ground_truth")):
            flawed.add(f"row {number}: {flaw}")
        else:
            kept.append(row)
    _refuse_if_most(flawed, len(kept))
    notes += _about(path, flawed.lines())
    return kept


def _refuse_if_most(unusable: Tally, usable: int) -> None:
    """Refuse a file in which most rows are unusable.

    Published benchmarks have a few bad rows. If most are bad, the file is not being read as it was meant.
    """
    if unusable.count > usable:
        raise DataError("\n".join(["Most rows cannot be used.", *unusable.lines()]))


def _about(path: Path, lines: list[str]) -> list[str]:
    return [line if line.startswith(" ") else f"{path}: {line}" for line in lines]


def _for_our_reward(row: dict[str, Any], index: int) -> dict[str, Any]:
    """The row without the numbering and extras that nothing reads, since their types differ between data sets."""
    extra: Any = row.get("extra_info") if isinstance(row.get("extra_info"), dict) else {}
    read = {name: value for name, value in extra.items() if name == "question" or name.endswith("_kwargs")}
    return _without(row, _ROW_NUMBER) | {"extra_info": {"index": index, **read}}


def _without(values: dict[str, Any], names: re.Pattern[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not names.fullmatch(name)}


def _distinct(rows: Rows, path: Path, task: Task | None, notes: list[str]) -> Rows:
    """Keep one row for each problem.

    Some benchmark files repeat each problem to get several samples. Counted apart, they would narrow an interval.
    """
    by_identity: dict[str, dict[str, Any]] = {}
    for row in rows:
        by_identity.setdefault(_identity(row, task), row)
    if len(by_identity) < len(rows):
        notes.append(f"{path}: {len(rows):,} rows hold {len(by_identity):,} different problems, and each counts once.")
    return list(by_identity.values())


def _identity(row: dict[str, Any], task: Task | None) -> str:
    """What the model is shown, and what its reward may read."""
    extra: Any = row.get("extra_info") if isinstance(row.get("extra_info"), dict) else {}
    if task:
        return repr([row.get(name) for name in _OUR_COLUMNS] + [extra.get("tools_kwargs")])
    # With no ground truth, an id may be all that tells an environment which problem to set.
    ignored = _ID if (row.get("reward_model") or {}).get("ground_truth") not in (None, "") else _ROW_NUMBER
    return repr(_without(row, ignored) | {"extra_info": _without(extra, ignored)})


def overlap_notes(problems: pa.Table, train_files: str | Sequence[str], prompt_key: str = "prompt") -> list[str]:
    """A warning for each source of `read_problems`' table that shares problems with a run's training files."""
    notes = []

    def trained_on() -> Iterator[Problem]:
        columns = [Column((prompt_key,)), Column(("reward_model",), required=False)]
        for name in [train_files] if isinstance(train_files, str) else train_files:
            path = os.path.expanduser(name)
            files = [] if os.path.isfile(path) else glob.glob(path, recursive=True)
            for file in map(Path, files or [path]):
                try:
                    yield from (Problem.of(row, file, prompt_key) for _, row in read_file(file, columns, narrow=True))
                except DataError as error:
                    notes.append(f"The problems were not compared with the training data. {error}")

    held_out = [Problem.of(row, row[SOURCE_COLUMN]) for row in problems.to_pylist()]
    return [f"Warning: {line}" for line in overlap_lines(held_out, trained_on())] + notes
