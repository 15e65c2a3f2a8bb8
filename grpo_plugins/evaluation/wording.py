"""Reads from a run's training data what stood around each question, so that raw problems are asked in the same way."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from grpo_plugins.data.choices import ASK_FOR_A_LETTER
from grpo_plugins.data.columns import Column
from grpo_plugins.data.instructions import without_format_instructions
from grpo_plugins.data.settings import MATH_INSTRUCTION, Task
from grpo_plugins.data.sources import read_file
from grpo_plugins.data.tasks import ASK_FOR_TRUE_OR_FALSE
from grpo_plugins.errors import DataError

_ROWS_READ = 200


@dataclass(frozen=True)
class Wording:
    """The values for `prepare`'s options of these names. An empty one adds nothing."""

    instruction: str
    system_prompt: str
    is_the_runs: bool
    """Whether the training data showed both. Where it did not, the default stands in."""

    @property
    def texts(self) -> str:
        instruction = f"the instruction `{self.instruction}`" if self.instruction else "no instruction"
        system = f"the system prompt `{self.system_prompt}`" if self.system_prompt else "no system prompt"
        return f"{instruction} and {system}"

    @property
    def note(self) -> str:
        if self.is_the_runs:
            return f"Added {self.texts}, as in the training data."
        return f"Added {self.texts}. This may differ from training; to choose the wording, run `prepare` first."


def wording_of(files: Iterable[Path], task: Task | None, prompt_key: str = "prompt") -> Wording:
    """Return the wording that these training files share. `task` is None under a reward that is not one of `Task`."""
    samples = [_first_rows(file, prompt_key) for file in files]
    system = _shared([[_system_prompt(prompt) for prompt, _ in rows] for rows in samples])
    instruction = _shared([[_instruction(*row) for row in rows] for rows in samples])
    if task == Task.constraints:  # Such a prompt states its own constraints, and gets no instruction.
        instruction = ""
    default = MATH_INSTRUCTION if task == Task.math else ""
    return Wording(default if instruction is None else instruction, system or "", None not in (instruction, system))


def _first_rows(file: Path, prompt_key: str) -> list[tuple[list[dict[str, Any]], Any]]:
    """Return each row's messages and its bare question, or nothing if the file is not at hand."""
    rows = []
    with suppress(DataError):
        records = read_file(file, [Column((prompt_key,)), Column(("extra_info",), required=False)], narrow=True)
        for _, row in islice(records, _ROWS_READ):
            prompt, extra = row.get(prompt_key), row.get("extra_info")
            if prompt and isinstance(prompt, list) and all(map(_is_text_message, prompt)):
                rows.append((prompt, extra.get("question") if isinstance(extra, dict) else None))
    return rows


def _is_text_message(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), str)


def _shared(by_file: Sequence[Sequence[str | None]]) -> str | None:
    """Return the text that most rows of every file have, if there is one."""
    usual: set[str | None] = set()
    for texts in by_file:
        usual.add(next((text for text, count in Counter(texts).items() if count > len(texts) / 2), None))
    return usual.pop() if len(usual) == 1 else None


def _system_prompt(prompt: list[dict[str, Any]]) -> str:
    return str(prompt[0]["content"]) if prompt[0].get("role") == "system" else ""


def _instruction(prompt: list[dict[str, Any]], question: Any) -> str | None:
    """Return what follows the question and its options, or None if the row does not show that."""
    content: str = prompt[-1]["content"]
    if not question or not isinstance(question, str) or not content.startswith(question):
        return None
    rest = content.removeprefix(question).rpartition(ASK_FOR_A_LETTER)[2]
    if rest := rest.removeprefix(f"\n\n{ASK_FOR_TRUE_OR_FALSE}").removeprefix("\n\n").lstrip(" "):
        return rest
    # A question may hold an instruction of its own, which raw problems would lack.
    with suppress(DataError):
        if without_format_instructions(question) == question:
            return ""
    return None
