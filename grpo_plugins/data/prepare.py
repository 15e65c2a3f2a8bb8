"""Turns raw records into verl's training and validation files."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, islice
from pathlib import Path

import pyarrow as pa

from grpo_plugins.data.cells import is_empty
from grpo_plugins.data.choices import NoSuchOption, UnclearNumber
from grpo_plugins.data.fields import Ambiguous, Field, Row
from grpo_plugins.data.kept_columns import KeptColumns
from grpo_plugins.data.parquet import check_outputs, write_tables
from grpo_plugins.data.records import BATCH_ROWS, Record, Tally, check_size
from grpo_plugins.data.settings import AnswerIs, PrepareSettings, Task
from grpo_plugins.data.sources import read_records
from grpo_plugins.data.split import QuestionSplit
from grpo_plugins.data.tasks import ConstraintReader, Example, MathReader, TaskReader
from grpo_plugins.errors import DataError

# One schema for every task, so that verl can join their files. Kept columns are added to extra_info.
SCHEMA = pa.schema(
    {
        "data_source": pa.string(),
        "prompt": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
        "reward_model": pa.struct({"style": pa.string(), "ground_truth": pa.string()}),
        "extra_info": pa.struct({"index": pa.int64(), "question": pa.string()}),
    }
)


def prepare_dataset(source: str, out: Path, settings: PrepareSettings, *, force: bool = False) -> list[str]:
    """Write `out` and its validation file, and return the report's lines."""
    val_out = out.parent / f"{out.stem}.val.parquet"
    check_outputs([out, val_out] if settings.val_fraction else [out], source=Path(source), force=force)
    conversion, batches = convert(source, settings)
    if settings.val_fraction:
        train, val = conversion.split.divide(batches, settings.val_fraction)
        tables = {out: train, val_out: val}
    else:
        tables = {out: pa.Table.from_batches(batches)}
    write_tables(tables, source=Path(source), force=force)
    report = [*conversion.report(), *(f"Wrote {len(rows):,} rows to {path}" for path, rows in tables.items())]
    if val_out not in tables and val_out.exists():
        report.append(f"Warning: {val_out} is from an earlier run, and may share questions with {out}.")
    return report


def convert(source: str, settings: PrepareSettings) -> tuple["Conversion", list[pa.RecordBatch]]:
    """Convert a source's rows.

    Start again if a number beside a list of options is unclear, and only one reading suits the whole file.
    """
    conversion = Conversion(source, settings)
    try:
        return conversion, conversion.batches()
    except UnclearNumber:
        readings = [each for each in AnswerIs if Conversion(source, replace(settings, answer_is=each)).fits_options()]
        if len(readings) != 1:
            raise
    conversion = Conversion(source, replace(settings, answer_is=readings[0]))
    conversion.inferred.append(f"The answers were read as with --answer-is {readings[0]}: nothing else fits every row")
    return conversion, conversion.batches()


def _reader(settings: PrepareSettings) -> TaskReader:
    if settings.task in list(Task):
        return MathReader(settings) if settings.task == Task.math else ConstraintReader(settings)
    # Finding the plugins imports PyTorch, for which the two tasks above need not wait.
    from grpo_plugins.core.rewards import reward_with_defaults
    from grpo_plugins.data.plugin_tasks import CodeReader, PluginReader

    reward = reward_with_defaults(settings.task)
    return (CodeReader if reward.name == "code" else PluginReader)(settings, reward)


class Conversion:
    """One source's rows in verl's format, and a report on what was done to them."""

    def __init__(self, source: str, settings: PrepareSettings) -> None:
        self._source = source
        self._settings = settings
        self._reader = _reader(settings)
        self._kept = KeptColumns([*settings.kept_columns, *self._reader.columns], self._reader.optional_columns)
        self._fields = {**self._reader.fields, **self._kept.fields, "source": Field(("data_source",), required=False)}
        self.split = QuestionSplit(settings.seed)
        self._places = lru_cache(maxsize=256)(self._locate)
        self._columns_read: dict[str, None] = {}
        self.inferred: list[str] = []
        self.unusable = Tally("Unusable rows, left out" if settings.skip_bad_rows else "Unusable rows")
        self._copies = Tally("Exact copies of an earlier row, left out (--keep-repeats keeps them)")
        self._repeats = Tally("Rows that repeat a question (kept, on the same side of the split)")
        self._conflicts = Tally("Of those, with a different answer")
        self._fixed = Tally(
            "Rows that `rephrase` will skip (code, unknown constraint sentences, or a request to repeat)"
        )

    def batches(self) -> list[pa.RecordBatch]:
        examples = self._examples()
        batches: list[pa.RecordBatch] = []
        while batch := list(islice(examples, BATCH_ROWS)):
            batches.append(_batch(batch, len(batches) * BATCH_ROWS))
        if self.unusable.count and not (batches and self._settings.skip_bad_rows):
            advice = "Fix them, or pass --skip-bad-rows." if batches else "No row is usable."
            raise DataError("\n".join([*self.unusable.lines(), advice]))
        if not batches:
            raise DataError(f"{self._source} has no rows.")
        if unused := self._reader.texts_not_found:
            raise DataError(f"--remove-text {min(unused)!r} is in no prompt.")
        return self._kept.joined_to(batches)

    def fits_options(self) -> bool:
        """Whether each answer of the first batch names one of its row's options."""
        for _, values in islice(self._records(), BATCH_ROWS):
            try:
                self._reader.read(Row(values, self._places(tuple(values))))
            except NoSuchOption:
                return False
            except DataError:
                continue
        return True

    def report(self) -> list[str]:
        tallies = self._copies, self._repeats, self._conflicts, self._fixed
        return [*self.how_read(), *(line for tally in tallies for line in tally.lines())]

    def how_read(self) -> list[str]:
        """The part of the report that is not about repeats or rewording."""
        return [
            f"Columns read: {', '.join(self._columns_read)}",
            *self.inferred,
            *self._reader.report(),
            *self.unusable.lines(),
        ]

    def _locate(self, header: tuple[str, ...]) -> dict[str, list[tuple[str, list[str]]]]:
        for field in self._fields.values():
            field.check(list(header))
        places = {role: field.locate(header) for role, field in self._fields.items()}
        question = places["question"]
        for role in ("context", "options", "lettered"):  # A column that is named as the question is nothing else.
            places[role] = [place for place in places.get(role, []) if place not in question]
        if any(place in question for place in places.get("answer") or places.get("ids", [])):
            raise DataError(f"The column {question[0][0]!r} cannot be the question and the ground truth.")
        names = (".".join([column.strip(), *keys]) for found in places.values() for column, keys in found)
        self._columns_read.update(dict.fromkeys(names))
        return places

    def _records(self) -> Iterator[Record]:
        return read_records(self._source, list(self._fields.values()), self._settings.subset, self._settings.split)

    def _examples(self) -> Iterator[tuple[str, Example]]:
        """Each usable row, with its `data_source`."""
        settings = self._settings
        seen: set[int] = set()
        copies: set[int] = set()
        size = 0
        for number, (place, values) in enumerate(self._records(), 1):
            check_size(self._source, size=size, rows=number)
            try:
                row = Row(values, self._places(tuple(values)))
                # A set that repeats every row, as DAPO-Math-17k does a hundred times, is converted only once.
                cells = hash(repr(values)) if self._copies.count else None
                if cells in copies:
                    self._copies.add(place)
                    continue
                example = self._reader.read(row)
                texts = [*(message.content for message in example.messages), example.ground_truth]
                row_size = len("".join(texts).encode())
            except UnicodeEncodeError:
                self.unusable.add(f"{place}: the text holds half of a surrogate pair.")
                continue
            except DataError as error:
                if all(map(is_empty, values.values())):
                    continue
                if isinstance(error, Ambiguous) or not (self._columns_read or settings.skip_bad_rows):
                    raise type(error)(f"{place}: {error}") from error
                self.unusable.add(f"{place}: {error}")
                continue
            source = settings.data_source or str(next(iter(row.cells("source").values()), settings.task))
            kept = self._kept.of(row)
            identity = hash((source, repr(kept), *texts))
            if identity in seen and not settings.keep_repeats:
                self._copies.add(place)
                copies.update([cells] if cells else [])
                continue
            seen.add(identity)
            size += row_size
            self._kept.add(kept)
            self._note(example, place)
            yield source, example

    def _note(self, example: Example, place: str) -> None:
        if not example.rewordable:
            self._fixed.add(place)
        if repeat := self.split.add(example.problem, example.ground_truth, place):
            first, same_truth = repeat
            self._repeats.add(f"{place} repeats {first}")
            # One request under different constraints is ordinary data; one problem with two answers is not.
            if not same_truth and self._settings.task == Task.math:
                self._conflicts.add(f"{place} against {first}")


def _batch(rows: list[tuple[str, Example]], first_index: int) -> pa.RecordBatch:
    """Build a batch by column, since nested Python objects for each row would cost more than reading it."""
    sources, examples = zip(*rows, strict=True)
    roles, contents = zip(*(message for example in examples for message in example.messages), strict=True)
    starts = list(accumulate((len(example.messages) for example in examples), initial=0))
    truths = [example.ground_truth for example in examples]
    questions = [example.rewordable for example in examples]
    columns = [
        list(sources),
        pa.ListArray.from_arrays(starts, pa.StructArray.from_arrays([roles, contents], ["role", "content"])),
        pa.StructArray.from_arrays([["rule"] * len(rows), truths], ["style", "ground_truth"]),
        pa.StructArray.from_arrays([range(first_index, first_index + len(rows)), questions], ["index", "question"]),
    ]
    return pa.record_batch(columns, SCHEMA)
