"""Adds the `rephrasings` column to a verl parquet file."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow as pa

from grpo_plugins.data.backends import Backend, Endpoint, LocalModel
from grpo_plugins.data.collect import Collection
from grpo_plugins.data.journal import open_journal
from grpo_plugins.data.parquet import check_outputs, check_parquet_size, open_parquet, write_tables
from grpo_plugins.data.questions import Location, Question, locate_questions
from grpo_plugins.data.records import BATCH_ROWS
from grpo_plugins.data.screening import Rejection
from grpo_plugins.data.settings import RephraseSettings
from grpo_plugins.data.wording import every_request
from grpo_plugins.errors import DataError

COLUMN = "rephrasings"


def rephrase_dataset(source: Path, out: Path, settings: RephraseSettings, *, force: bool = False) -> list[str]:
    """Write `out`, and return the report's lines."""
    check_outputs([out], source=source, force=force)
    with open_parquet(source) as file:
        check_parquet_size(source, file, file.schema_arrow.names)
        table = file.read()
    if COLUMN in table.column_names:
        if not force:
            raise DataError(f"{source} already has the column `{COLUMN}`. Pass --force to write {out} with new ones.")
        table = table.drop_columns(COLUMN)
    locations = locate_questions(table, settings.fixed_texts)
    questions = list(dict.fromkeys(location.question for location in locations if location))
    backend: Backend = Endpoint(settings) if settings.endpoint else LocalModel(settings)
    journal_path = out.with_name(f"{out.name}.journal")
    with open_journal(journal_path, _identity(questions, settings)) as journal:
        collection = Collection(questions, settings, journal)
        collection.run(backend)
        accepted = dict(zip(questions, collection.accepted, strict=True))
        wordings = [accepted[location.question] if location else [] for location in locations]
        report = _report(collection, wordings, locations.count(None), settings.n)
        if not any(wordings):
            raise DataError("\n".join([f"No rephrasing was accepted, so {out} was not written.", *report]))
        column = _message_lists(table["prompt"], locations, wordings)
        write_tables({out: table.append_column(COLUMN, column)}, source=source, force=force)
    return [
        *report,
        f"Wrote {len(table):,} rows to {out}",
        f"Keep {journal_path} to raise --n or --attempts later without asking twice; training does not need it.",
    ]


def _identity(questions: list[Question], settings: RephraseSettings) -> dict[str, Any]:
    """Return what a journal's replies depend on.

    The endpoint's address is left out, since a restarted server often has a new one.
    """
    digest = hashlib.sha256()
    for question in questions:
        digest.update(json.dumps(question).encode())
    return {
        "questions": digest.hexdigest(),
        "instructions to the model": hashlib.sha256(json.dumps(every_request("")).encode()).hexdigest(),
        "--model": settings.model,
        "--temperature": settings.sampling_temperature,
        "--max-tokens": settings.max_tokens,
        "--seed": settings.seed,
    }


def _message_lists(
    prompts: pa.ChunkedArray, locations: list[Location | None], wordings: list[list[str]]
) -> pa.ChunkedArray:
    chunks = []
    for start in range(0, len(prompts), BATCH_ROWS):
        rows = slice(start, start + BATCH_ROWS)
        lists = [
            [location.reword(prompt, text) for text in texts] if location else []
            for prompt, location, texts in zip(prompts[rows].to_pylist(), locations[rows], wordings[rows], strict=True)
        ]
        chunks.append(pa.array(lists, pa.list_(prompts.type)))
    return pa.chunked_array(chunks)


def _report(collection: Collection, wordings: list[list[str]], skipped: int, n: int) -> list[str]:
    replies = collection.replies
    accepted = replies - collection.rejected.total()
    rows_by_count = Counter(map(len, wordings))
    return [
        f"Replies: {replies:,} ({collection.resumed:,} from the journal)",
        f"Accepted: {accepted:,} ({accepted / max(replies, 1):.0%})",
        f"Rejected: {replies - accepted:,}",
        *(f"  {reason}: {collection.rejected[reason]:,}" for reason in Rejection),
        *collection.refused.lines(),
        *([f"Rows with no question to reword: {skipped:,}"] if skipped else []),
        f"Rows with all {n} rephrasings: {rows_by_count[n]:,}; with none: {rows_by_count[0]:,}",
    ]
