"""The options of `prepare` and `rephrase`, with their defaults and checks."""

import math
from dataclasses import dataclass
from enum import StrEnum

from grpo_plugins.errors import raise_all

MATH_INSTRUCTION = r"Reason step by step, and put your final answer in \boxed{}."
DEFAULT_RETRIES = 5
DEFAULT_TIMEOUT = 120
DEFAULT_TEMPERATURE = 0.8
_REFERENCE_OPTIONS = ("answer_column", "instruction")
_MATH_OPTIONS = ("context_column", "options_column", "answer_is", "decimal_mark")


class Task(StrEnum):
    """The tasks whose rows are read by rules of their own. Any other installed reward is a task too."""

    math = "math"
    constraints = "constraints"


class AnswerIs(StrEnum):
    """How an answer names one of a question's options, if not by its letter."""

    text = "text"
    index_from_0 = "index-from-0"
    index_from_1 = "index-from-1"


@dataclass(frozen=True, kw_only=True)
class PrepareSettings:
    task: str
    prompt_column: str | None = None
    answer_column: str | None = None
    context_column: str | None = None
    options_column: str | None = None
    answer_is: AnswerIs | None = None
    decimal_mark: str | None = None
    instruction: str | None = None
    removed_texts: tuple[str, ...] = ()
    kept_columns: tuple[str, ...] = ()
    system_prompt: str | None = None
    data_source: str | None = None
    val_fraction: float = 0.05
    seed: int = 0
    subset: str | None = None
    split: str | None = None
    skip_bad_rows: bool = False
    keep_repeats: bool = False
    ignore_pictures: bool = False

    def __post_init__(self) -> None:
        problems = []
        if not 0 <= self.val_fraction < 1:
            problems.append(f"--val-fraction must be at least 0 and below 1, not {self.val_fraction}.")
        if self.decimal_mark not in (None, ".", ","):
            problems.append(f"--decimal-mark must be a point or a comma, not {self.decimal_mark!r}.")
        if self.task == Task.constraints:
            problems += [f"{flag} is not for --task constraints." for flag in given_flags(self, *_REFERENCE_OPTIONS)]
        if self.task != Task.math:
            problems += [f"{flag} is only for --task math." for flag in given_flags(self, *_MATH_OPTIONS)]
            problems += ["--ignore-pictures is only for --task math."] if self.ignore_pictures else []
        raise_all(problems)


@dataclass(frozen=True, kw_only=True)
class RephraseSettings:
    model: str
    endpoint: str | None = None
    n: int = 3
    attempts: int | None = None
    fixed_texts: tuple[str, ...] = ()
    temperature: float | None = None
    max_tokens: int = 1024
    seed: int = 0
    concurrency: int = 8
    api_key_env: str | None = None
    retries: int | None = None
    timeout: float | None = None
    max_unanswered: float = 0.1

    @property
    def sampling_temperature(self) -> float:
        return DEFAULT_TEMPERATURE if self.temperature is None else self.temperature

    @property
    def max_attempts(self) -> int:
        return 2 * self.n if self.attempts is None else self.attempts

    def __post_init__(self) -> None:
        minimums = {"n": 1, "attempts": self.n, "max_tokens": 1, "concurrency": 1, "retries": 0}
        problems = [
            f"{flag_of(name)} must be at least {minimum}, not {value}."
            for name, minimum in minimums.items()
            if (value := getattr(self, name)) is not None and value < minimum
        ]
        problems += [
            f"{flag_of(name)} must be above 0, not {value}."
            for name in ("temperature", "timeout")
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf
        ]
        if not 0 <= self.max_unanswered <= 1:
            problems.append(f"--max-unanswered must be from 0 to 1, not {self.max_unanswered}.")
        if self.endpoint is None:
            problems += [f"{flag} needs --endpoint." for flag in given_flags(self, "api_key_env", "retries", "timeout")]
        elif not self.endpoint.startswith(("http://", "https://")):
            problems.append("--endpoint must start with http:// or https://.")
        raise_all(problems)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def given_flags(settings: object, *names: str) -> list[str]:
    return [flag_of(name) for name in names if getattr(settings, name) is not None]
