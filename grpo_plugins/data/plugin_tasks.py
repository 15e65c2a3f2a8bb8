"""What `prepare` takes from a row for any installed reward, and for the code reward."""

import json
from dataclasses import replace
from typing import Any

from grpo_plugins.core.rewards import Reward
from grpo_plugins.data import code_layouts
from grpo_plugins.data.cells import is_empty, number_text, structured
from grpo_plugins.data.fields import Field, Row
from grpo_plugins.data.messages import Message
from grpo_plugins.data.settings import PrepareSettings
from grpo_plugins.data.tasks import VERL_TRUTH, Example, TaskReader
from grpo_plugins.errors import DataError


class PluginReader(TaskReader):
    """Reads rows for any installed reward.

    The reward's traits say where the reference is, and what to add to the question.
    """

    def __init__(self, settings: PrepareSettings, reward: Reward) -> None:
        super().__init__(settings)
        self._reward, traits = reward, reward.traits
        self.columns, self.optional_columns = traits.columns, traits.optional_columns
        self._instruction = traits.instruction if settings.instruction is None else settings.instruction
        if not settings.prompt_column:
            question = self.fields["question"]
            self.fields["question"] = replace(question, last_resort=(*question.last_resort, "text"))
        reference = Field(traits.reference_columns, "--answer-column", (), traits.needs_reference, VERL_TRUTH)
        self.fields["answer"] = reference.named(settings.answer_column)

    def read(self, row: Row) -> Example:
        *earlier, (_, question) = row.read("question", self._messages, "Choose with --prompt-column")
        problem, rewordable, reference = self._problem(row, question)
        self._reward.check_reference(reference)
        instruction = "" if self._instruction in problem else f"\n\n{self._instruction}"
        return Example([*earlier, Message("user", problem + instruction)], problem, rewordable, reference)

    def _problem(self, row: Row, question: str) -> tuple[str, str, str]:
        """What is asked, the part of it that may be reworded, and the reference."""
        return question, question, row.read("answer", _reference_text, "Choose with --answer-column")


def _reference_text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return (cell or "").strip()
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return number_text(cell)
    return json.dumps(cell, ensure_ascii=False, default=str)


class CodeReader(PluginReader):
    def __init__(self, settings: PrepareSettings, reward: Reward) -> None:
        super().__init__(settings, reward)
        if not settings.answer_column:
            self.fields["answer"] = replace(self.fields["answer"], last_resort=("test", "ground_truth"))
        self.fields |= {
            "setup": Field(("test_imports", "test_setup_code"), required=False),
            "entry point": Field(("entry_point",), required=False),
            "starter": Field(("starter_code",), required=False),
        }

    def _problem(self, row: Row, question: str) -> tuple[str, str, str]:
        entry_point, starter = (row.read(role, _reference_text, "Rename one") for role in ("entry point", "starter"))
        problem, rewordable = question, question
        if entry_point and f"def {entry_point}(" in question and "```" not in question:
            problem, rewordable = f"Complete this code.\n\n{_fenced(question)}", ""
        elif starter and starter not in question:
            problem += f"\n\nStart from this code.\n\n{_fenced(starter)}"
        tests = self._tests(row, question, problem, entry_point)
        if isinstance(tests[0], str) and (calls := code_layouts.example_calls(tests[0], problem)):
            problem += f"\n\nIt will be called like this: {', '.join(f'`{call}`' for call in calls)}"
        return problem, rewordable, json.dumps(tests, ensure_ascii=False, default=str)

    @staticmethod
    def _tests(row: Row, question: str, problem: str, entry_point: str) -> list[Any]:
        tests = row.read("answer", structured, "Choose with --answer-column")
        if isinstance(tests, dict):
            tests = code_layouts.from_inputs_and_outputs(tests, problem)
        elif isinstance(tests, str) and entry_point:
            tests = code_layouts.from_check_function(tests, entry_point, question)
        elif isinstance(tests, str):
            tests = code_layouts.from_script(tests)
        if is_empty(tests) or not isinstance(tests, list):
            raise DataError("there are no tests.")
        cells = map(structured, row.cells("setup").values())
        setup = [str(line) for cell in cells for line in (cell if isinstance(cell, list) else [cell])]
        return ["\n".join([*setup, test.strip()]) if isinstance(test, str) else test for test in tests]


def _fenced(code: str) -> str:
    return f"```python\n{code}\n```"
