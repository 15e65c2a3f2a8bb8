"""The share of a prompt's constraints that a response meets."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from inspect import signature
from typing import Any

from pydantic import TypeAdapter, ValidationError, validate_call

from grpo_plugins.errors import DataError, raise_all, suggest
from grpo_plugins.rewards.checkers import CHECKERS
from grpo_plugins.rewards.reasoning import final_answer, without_tool_calls
from grpo_plugins.rewards.text import says_nothing

Arguments = Mapping[str, Any] | None

_COLUMNS = TypeAdapter(tuple[list[str], list[Arguments]])
# Tags in which a model's template or system prompt has it wrap its answer. The user never sees them.
_OPENING_TAG = re.compile(r"(?i)<(?:final_)?answer>|<\|(?:start_(?:response|text|answer)|begin_of_solution)\|>")
_CLOSING_TAG = re.compile(r"(?i)</(?:final_)?answer>|<\|end_(?:response|text|answer|of_solution)\|>")
# OpenRLHF's own loop gives the prompt with its chat template applied.
_TURN_MARK = re.compile(r"<[|\uff5c][^<>]*>(?:system|user|assistant)?|<\w+_of_turn>(?:user|model)?|\[/?INST\]")
_IN_DOCUMENT = re.compile(r"```|<[?a-zA-Z]|[{\[]")
"""How XML or JSON starts. Inside it, <answer> is the document's own."""


def constraint_reward(
    response: str,
    instruction_id_list: Iterable[str],
    kwargs: Iterable[Arguments],
    *,
    question: str = "",
    reasoning_opened: bool = False,
) -> float:
    """The fraction of the constraints that the text after any reasoning meets.

    An answer that says nothing scores 0: mere punctuation, or one that only echoes the `question`.
    `reasoning_opened` says that the prompt ended with a tag such as `<think>`.
    """
    for name, text in [("response", response), ("question", question)]:
        if not isinstance(text, str):
            raise DataError(f"The {name} must be text, not {type(text).__name__}.")
    answer = _unwrapped(without_tool_calls(final_answer(response, reasoning_opened)))
    constraints = _pair_up(instruction_id_list, kwargs)
    met = _check_all(answer, constraints)
    repeated = [str((arguments or {}).get("prompt_to_repeat") or "") for _, arguments in constraints]
    return 0.0 if says_nothing(answer, [*_TURN_MARK.split(question), *repeated]) else sum(met) / len(met)


def validate_constraints(instruction_id_list: Iterable[str], kwargs: Iterable[Arguments]) -> None:
    """Raise a DataError that names every unknown id and every missing or unusable argument."""
    # Running the checkers, on a text with letters in it, also finds a missing language model.
    _check_all("text", _pair_up(instruction_id_list, kwargs))


def _unwrapped(answer: str) -> str:
    """The answer without the tags around it. Text outside the tags still counts, or it could hide a broken rule."""
    if not (opening := _OPENING_TAG.search(answer)) or _IN_DOCUMENT.match(answer[: opening.start()].lstrip()):
        return answer
    inner = answer[opening.end() :]
    if closings := list(_CLOSING_TAG.finditer(inner)):
        inner = inner[: closings[-1].start()] + inner[closings[-1].end() :]
    return (answer[: opening.start()] + inner).strip()


def _check_all(response: str, constraints: list[tuple[str, Arguments]]) -> list[bool]:
    met, problems = [], []
    for name, arguments in constraints:
        if name not in CHECKERS:
            problems.append(f"Unknown constraint id {name!r}. {suggest(name, CHECKERS)}")
            continue
        checker, parameters = _validating_checker(name)
        # Parquet gives each constraint the keys of all the others too, set to None.
        given = {key: value for key, value in (arguments or {}).items() if key in parameters and value is not None}
        try:
            met.append(checker(response, **given))
        except ValidationError as error:
            problems += [f"{name}: {_describe(detail)}" for detail in error.errors()]
        except ValueError as error:
            problems.append(f"{name}: {error}.")
    raise_all(problems, DataError)
    return met


def _pair_up(instruction_id_list: Iterable[str], kwargs: Iterable[Arguments]) -> list[tuple[str, Arguments]]:
    try:
        names, arguments = _COLUMNS.validate_python((instruction_id_list, kwargs))
    except ValidationError:
        raise DataError(
            "instruction_id_list must be a list of ids and kwargs a list of mappings, "
            f"not {instruction_id_list!r:.200} and {kwargs!r:.200}."
        ) from None
    if not names:
        raise DataError("instruction_id_list is empty: a prompt needs at least one constraint.")
    if len(names) != len(arguments):
        raise DataError(f"instruction_id_list has {len(names)} entries but kwargs has {len(arguments)}.")
    return list(zip(names, arguments, strict=True))


@cache
def _validating_checker(name: str) -> tuple[Callable[..., bool], frozenset[str]]:
    checker = CHECKERS[name]
    return validate_call(checker), frozenset(signature(checker).parameters) - {"response"}


def _describe(detail: Mapping[str, Any]) -> str:
    argument = detail["loc"][0]
    if detail["type"].startswith("missing"):
        return f"the argument {argument} is missing."
    return f"{argument}={detail['input']!r:.80} is unusable: {detail['msg'].removeprefix('Value error, ').rstrip('.')}."
