"""Finds the question inside a verl prompt, and puts another wording in its place."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from grpo_plugins.data.records import BATCH_ROWS
from grpo_plugins.data.text import longest_first, stretches_outside
from grpo_plugins.errors import DataError

Messages = list[dict[str, Any]]
_WORDS_IN_AN_INSTRUCTION = 5


class Question(NamedTuple):
    text: str
    answer: str


class Location(NamedTuple):
    question: Question
    message: int
    start: int

    def reword(self, prompt: Messages, wording: str) -> Messages:
        message = prompt[self.message]
        content = message["content"]
        content = content[: self.start] + wording + content[self.start + len(self.question.text) :]
        return [*prompt[: self.message], {**message, "content": content}, *prompt[self.message + 1 :]]


def locate_questions(table: pa.Table, fixed_texts: Sequence[str]) -> list[Location | None]:
    """For each row, its question in the last user message; None where `prepare` found none to reword."""
    if "prompt" not in table.column_names:
        raise DataError("There is no `prompt` column. Run `grpo-plugins prepare` first.")
    locations: list[Location | None] = []
    unmarked = set()
    unseen = fixed = longest_first(fixed_texts)
    for number, row in enumerate(_rows(table), 1):
        position = _last_user_message(row, number)
        content = row["prompt"][position]["content"]
        unseen = [text for text in unseen if text not in content]
        marked = _field(row, "extra_info", "question")
        if not isinstance(marked, str) or marked not in content:
            marked = content
        if not (text := _outside(marked, fixed, number)):
            locations.append(None)
            continue
        if marked == content:
            unmarked.add(text)
        answer = _field(row, "reward_model", "ground_truth")
        question = Question(text, "" if answer is None else str(answer))
        locations.append(Location(question, position, _start(content, text, fixed)))
    if unseen:
        raise DataError(f"--fixed-text {unseen[0]!r} is in no row's last user message.")
    if "" not in fixed_texts:
        _refuse_shared_instruction(unmarked)
    if not any(locations):
        raise DataError(
            "No row has a question to reword. For constraint data, give `prepare` a `constraints` column "
            "with each prompt's constraint sentences."
        )
    return locations


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(BATCH_ROWS):
        yield from batch.to_pylist()


def _field(row: dict[str, Any], column: str, name: str) -> Any:
    return row[column].get(name) if isinstance(row.get(column), dict) else None


def _last_user_message(row: dict[str, Any], number: int) -> int:
    prompt = row["prompt"]
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        raise DataError(f"row {number}: `prompt` is not a list of messages. Run `grpo-plugins prepare` first.")
    users = [position for position, message in enumerate(prompt) if message.get("role") == "user"]
    if not users:
        raise DataError(f"row {number}: `prompt` has no user message.")
    if not isinstance(prompt[users[-1]].get("content"), str) or any(map(row.get, ("images", "videos", "audios"))):
        raise DataError(f"row {number}: only text prompts can be reworded.")
    return users[-1]


def _outside(content: str, fixed: list[str], number: int) -> str:
    stretches = stretches_outside(content, fixed)
    if len(stretches) > 1:
        raise DataError(
            f"row {number}: --fixed-text leaves text on both sides: {stretches[0]!r:.60} and {stretches[1]!r:.60}. "
            "Name everything but the question."
        )
    return "".join(stretches)


def _start(content: str, question: str, fixed: list[str]) -> int:
    # Fixed text may hold the question's words too, as a worked example does.
    masked = content
    for text in fixed:
        masked = masked.replace(text, "\0" * len(text))
    return (masked if question in masked else content).index(question)


def _refuse_shared_instruction(messages: set[str]) -> None:
    if len(messages) < 2:
        return
    opening = os.path.commonprefix(list(messages))  # noqa: RUF071
    ending = os.path.commonprefix([message[::-1] for message in messages])[::-1]  # noqa: RUF071
    if shared := [text for text in (opening, ending) if len(text.split()) >= _WORDS_IN_AN_INSTRUCTION]:
        texts = " and ".join(f'"{text.strip()}"' for text in shared)
        raise DataError(
            f"Every prompt holds {texts}. Name the instruction with --fixed-text so that it is not reworded, "
            "or pass --fixed-text '' if that is part of the question."
        )
