"""The reward for code: unit tests, run in a sandbox."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpo_plugins.api.options import Count, Positive, option_values, options_model, validate
from grpo_plugins.api.traits import declare
from grpo_plugins.errors import DataError, raise_all
from grpo_plugins.rewards.programs.blocks import last_code_block
from grpo_plugins.rewards.programs.inside.supervisor import PASSED, TIMED_OUT
from grpo_plugins.rewards.programs.sandbox import Limits, require_isolation, run_tests
from grpo_plugins.rewards.programs.unit_tests import read_tests
from grpo_plugins.rewards.reasoning import final_answer


@declare(
    check=lambda options: require_isolation(Limits(**options)),
    check_reference=read_tests,
    reference_columns=("tests", "test_list", "test_cases", "unit_tests", "input_output"),
    instruction="Write the complete Python code, with its imports, in one ```python block.",
)
def code(
    response: str,
    reference: Any,
    *,
    time_limit: Positive = 4.0,
    memory_mb: Count = 1024,
    processes: Count = 8,
    packages: tuple[str, ...] = ("numpy",),
) -> dict[str, float]:
    """The share of the unit tests that the response's last code block passes, under bubblewrap.

    The reference is a list of assertions or of `{"input": ..., "output": ...}`, or such a list as JSON. `acc` is 1
    only if all pass. `time_limit` is in seconds, for each test. After three tests have run out of time, the rest fail.
    """
    tests, limits = read_tests(reference), Limits(time_limit, memory_mb, processes, packages)
    require_isolation(limits)
    program = last_code_block(response)
    verdicts = run_tests(program, tests, limits) if program else []
    score = verdicts.count(PASSED) / len(tests)
    return {
        "score": score,
        "acc": float(score == 1),
        "has_code": float(bool(program)),
        "timed_out": float(TIMED_OUT in verdicts),
    }


_OPTIONS = options_model(code)


def code_reward(
    response: str, tests: Sequence[str | Mapping[str, str]], *, reasoning_opened: bool = False, **options: Any
) -> float:
    """The share of `tests` that the last code block after any reasoning passes. `options` are those of `code`."""
    if not isinstance(response, str):
        raise DataError(f"The response must be text, not {type(response).__name__}.")
    problems: list[str] = []
    checked = validate(_OPTIONS, options, "code_reward", problems)
    raise_all(problems)
    assert checked is not None
    return code(final_answer(response, reasoning_opened), tests, **option_values(checked))["score"]
