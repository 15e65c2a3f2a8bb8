"""What each task takes from a row: the messages, the question inside them, and the ground truth."""

import json
import re
from contextlib import suppress
from functools import partial
from types import NoneType
from typing import Any, NamedTuple

from grpo_plugins.data.answers import reference_answer, refuse_cut_row, with_decimal_point
from grpo_plugins.data.cells import as_text, says_nothing, structured
from grpo_plugins.data.choices import LETTER_COLUMNS, as_letters, is_letter, with_options, without_label
from grpo_plugins.data.columns import plain_name
from grpo_plugins.data.fields import Field, Row
from grpo_plugins.data.instructions import without_format_instructions
from grpo_plugins.data.messages import Message, read_messages
from grpo_plugins.data.records import TableRow
from grpo_plugins.data.settings import MATH_INSTRUCTION, PrepareSettings
from grpo_plugins.data.text import longest_first, stretches_outside
from grpo_plugins.data.unanswerable import PICTURE_COLUMNS, reference_flaw, refuse_picture
from grpo_plugins.errors import DataError
from grpo_plugins.rewards import validate_constraints
from grpo_plugins.rewards.references import accepted_forms, stored_reference

_QUESTION = Field(
    ("question", "problem", "prompt", "query"),
    "--prompt-column",
    ("messages", "conversations", "input", "content"),
    in_verl="prompt",
    partial_beside=("input", "instruction"),  # as in Alpaca's layout
)
VERL_TRUTH = "reward_model.ground_truth"
_ANSWER = Field(
    ("answer", "final_answer", "expected_answer", "ground_truth", VERL_TRUTH),
    "--answer-column",
    ("choice_answer", "answerkey", "solution", "label", "target", "correct", "gt"),
    in_verl=VERL_TRUTH,
)
USUAL_NAMES = (*_QUESTION.names, *_QUESTION.last_resort, *_ANSWER.names, *_ANSWER.last_resort, "kwargs")
"""The column names that tell a file's header from what surrounds it, before its task is known."""
_LETTER = Field(("choice_answer",), None, ("label", "answerkey", "correct"), required=False)
_CONTEXT = Field(("context", "body", "passage", "story", "table"), "--context-column", required=False)
_OPTIONS = Field(("options", "choices", "answer_choices"), "--options-column", required=False)
_TOTAL = re.compile(r"(?:grand |sub)?total:?|sum:?|average:?", re.IGNORECASE)
_REPLACED = "Instructions on the answer's format were replaced"
ASK_FOR_TRUE_OR_FALSE = "The answer is True or False."
_MOST_REMEMBERED_CONSTRAINTS = 100_000
_TRUTH_ENCODER = json.JSONEncoder(ensure_ascii=False, sort_keys=True, default=str)


class Example(NamedTuple):
    messages: list[Message]
    problem: str
    """The text by which two rows count as the same question."""
    rewordable: str
    """The part of the last message that `rephrase` may reword, which may be empty."""
    ground_truth: str


class TaskReader:
    """Turns a row into an `Example`. `fields` are the task's columns, by role."""

    columns: tuple[str, ...] = ()
    optional_columns: tuple[str, ...] = ()
    """The columns that the reward reads if the data has them. They are carried along, as `columns` are."""

    def __init__(self, settings: PrepareSettings) -> None:
        self._settings = settings
        self.fields = {"question": _QUESTION.named(settings.prompt_column)}
        self.texts_not_found = set(settings.removed_texts)
        self._changes: dict[str, str] = {}

    def read(self, row: Row) -> Example:
        raise NotImplementedError

    def report(self) -> list[str]:
        """The first example of each kind of change, for the user to check."""
        return [f"{kind}, such as {example}" for kind, example in self._changes.items()]

    def _messages(self, cell: Any) -> list[Message]:
        """Return the prompt's messages, cleaned. A message that held only an instruction is left out."""
        *earlier, last = (Message(role, self._cleaned(content)) for role, content in read_messages(cell))
        if not last.content or _TOTAL.fullmatch(last.content):
            raise DataError(f"there is no question in {cell!r:.60}.")
        if system := self._settings.system_prompt:
            earlier = [Message("system", system), *(message for message in earlier if message.role != "system")]
        return [*(message for message in earlier if message.content), last]

    def _cleaned(self, content: str) -> str:
        for text in self._settings.removed_texts:
            if text in content:
                self.texts_not_found.discard(text)
                content = content.replace(text, "").strip()
        return content


class MathReader(TaskReader):
    def __init__(self, settings: PrepareSettings) -> None:
        super().__init__(settings)
        self._instruction = MATH_INSTRUCTION if settings.instruction is None else settings.instruction
        self.fields |= {
            "answer": _ANSWER.named(settings.answer_column),
            "letter": _LETTER.named("" if settings.answer_column else None),
            "in parts": Field(("is_multiple_answer",), required=False),
            "picture": Field(() if settings.ignore_pictures else PICTURE_COLUMNS, required=False),
            "context": _CONTEXT.named(settings.context_column),
            "options": _OPTIONS.named(settings.options_column),
            "lettered": Field(LETTER_COLUMNS if settings.options_column is None else (), required=False),
        }

    def read(self, row: Row) -> Example:
        *earlier, (_, question) = row.read("question", self._messages, "Choose with --prompt-column")
        answer = self._answer(row)
        separator = row.values.separator if isinstance(row.values, TableRow) else None
        if separator:
            self._refuse_cut_row(row, question, separator)
        question = self._with_context(row, question)
        if not self._settings.ignore_pictures:
            refuse_picture(question, row.cells("picture"))
        problem = question
        if options := self._options(row, answer):
            listed, answer = with_options(options, answer, self._settings.answer_is)
            problem = f"{question}\n\n{listed}"
        elif (number := with_decimal_point(answer, self._settings.decimal_mark, separator)) != answer:
            self._changes.setdefault("Decimal commas were read", f"{answer} for {number}")
            answer = number
        elif answer in ("True", "False") and self._instruction and "false" not in question.lower():
            problem = f"{question}\n\n{ASK_FOR_TRUE_OR_FALSE}"
        if flaw := reference_flaw(answer):
            raise DataError(flaw)
        content = f"{problem}\n\n{self._instruction}" if self._instruction else problem
        return Example([*earlier, Message("user", content)], problem, question, answer)

    def _answer(self, row: Row) -> str:
        in_parts = "true" in [str(cell).lower() for cell in row.cells("in parts").values()]
        read = partial(row.read, "answer", partial(reference_answer, in_parts=in_parts), "Choose with --answer-column")
        column, cell = next(iter(row.cells("letter").items()), ("", ""))
        letter = as_letters(cell) if column else ""
        if letter and set(row.cells("answer")) <= {column}:
            return letter
        # Beside an answer, a `label` may be anything else.
        if letter and plain_name(column) == "choice_answer":
            with suppress(DataError):  # The option's text may be prose.
                text = without_label(read(), letter)
                if text and not as_letters(text) and not row.cells("options"):
                    return stored_reference([letter, text])
            return letter
        answer = read()
        if answer.startswith("{") and len(forms := accepted_forms(answer)) > 1:
            self._changes.setdefault("Some answers have several accepted forms", f"{forms!r:.100}")
        return answer

    def _cleaned(self, content: str) -> str:
        content = super()._cleaned(content)
        # With no instruction to put in their place, the prompt's own stay.
        cleaned = without_format_instructions(content) if self._instruction else content
        if cleaned != content and _REPLACED not in self._changes:
            self._changes[_REPLACED] = f"in {content!r:.300}, which leaves {cleaned!r:.100}"
        return cleaned

    @staticmethod
    def _refuse_cut_row(row: Row, question: str, separator: str) -> None:
        column, cell = next(iter((row.cells("answer") or row.cells("letter")).items()))
        following = list(row.values.values())[list(row.values).index(column) + 1 :]
        # The cells of a cut row can only shift into a column that follows.
        if following and isinstance(cell, str) and "####" not in cell and "\\boxed" not in cell:
            refuse_cut_row(question, cell.strip(), following[0], separator)

    def _with_context(self, row: Row, question: str) -> str:
        if _is_finished_prompt(row) and not self._settings.context_column:
            return question
        for column, cell in reversed(row.cells("context").items()):
            lines = cell if isinstance(cell, list) else [cell]
            context = self._cleaned("\n".join(as_text(line, column) for line in lines if not says_nothing(line)))
            if question in context:
                question = context
            elif context not in question:
                question = f"{context}\n\n{question}"
        return question

    def _options(self, row: Row, answer: str) -> Any:
        if _is_finished_prompt(row) and not self._settings.options_column:
            return None
        if row.cells("options"):
            options = row.read("options", structured, "Choose with --options-column")
            return None if says_nothing(options) else options
        # Columns called A and B may be anything else, unless the answer names one.
        if is_letter(answer) or self._settings.answer_is:
            return {column.strip()[-1]: cell for column, cell in row.cells("lettered").items()}
        return None


def _is_finished_prompt(row: Row) -> bool:
    """Whether the row is in verl's format.

    verl shows the model nothing but `prompt`, so the other columns of its files are not part of the question.
    """
    return "reward_model" in row.values and "prompt" in row.values


class ConstraintReader(TaskReader):
    def __init__(self, settings: PrepareSettings) -> None:
        super().__init__(settings)
        self.fields |= {
            "ids": Field(("instruction_id_list", "instruction_id"), None, ("ground_truth",), in_verl=VERL_TRUTH),
            "kwargs": Field(("kwargs",), required=False),
            "sentences": Field(("constraints",), None, ("constraint",), required=False),
            "prepared question": Field(("extra_info.question",), required=False),
        }
        # Most constraints recur, and validating one runs its checker.
        self._valid: set[tuple[str, str]] = set()

    def read(self, row: Row) -> Example:
        messages = row.read("question", self._messages, "Choose with --prompt-column")
        content = messages[-1].content
        ids, kwargs = self._constraints(row)
        truth = _TRUTH_ENCODER.encode({"instruction_id_list": ids, "kwargs": kwargs})
        question = _question_in(content, row)
        # A response that repeats a reworded request would fail against the original.
        rewordable = "" if "combination:repeat_prompt" in ids else question
        return Example(messages, question or content, rewordable, truth)

    def _constraints(self, row: Row) -> tuple[list[str], list[dict[str, Any]]]:
        ids, kwargs = row.read("ids", structured, "Rename one"), row.read("kwargs", structured, "Rename one")
        # A ground truth holds both in one mapping, which Ai2's data sets put in a list.
        both = ids[0] if isinstance(ids, list) and len(ids) == 1 else ids
        if isinstance(both, dict):
            ids, kwargs = both.get("instruction_id_list") or both.get("instruction_id"), both.get("kwargs")
        ids = _list_of(str, ids, "instruction_id_list")
        # Parquet gives each constraint the keys of all the others too, set to None.
        kwargs = [
            {key: value for key, value in (entry or {}).items() if value is not None}
            for entry in _list_of((dict, NoneType), kwargs, "kwargs")
        ]
        constraints = set(zip(ids, map(repr, kwargs), strict=False))
        if not (0 < len(ids) == len(kwargs) and constraints <= self._valid):
            validate_constraints(ids, kwargs)
            if len(self._valid) < _MOST_REMEMBERED_CONSTRAINTS:
                self._valid |= constraints
        return ids, kwargs


def _list_of(kind: Any, value: Any, column: str) -> list[Any]:
    if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
        raise DataError(f"{column} must be a list with one entry for each constraint, not {value!r:.60}.")
    return value


def _question_in(content: str, row: Row) -> str:
    """Return the prompt's longest stretch outside the constraint sentences, or nothing unless they can all be found."""
    sentences = row.read("sentences", structured, "Rename one")
    if not sentences:
        prepared = row.read("prepared question", structured, "Rename one")
        return prepared if isinstance(prepared, str) and prepared in content and prepared != content else ""
    if isinstance(sentences, str):
        sentences = sentences.split("\t")  # as in Ai2's data sets
    sentences = longest_first(_list_of(str, sentences, "constraints"))
    if not sentences or not all(sentence in content for sentence in sentences):
        return ""
    return max(stretches_outside(content, sentences), key=len, default="")
