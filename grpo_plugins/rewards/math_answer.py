"""Whether a response's last boxed answer equals the reference answer."""

import math
from typing import Any

from grpo_plugins.errors import DataError
from grpo_plugins.extras import require_extra
from grpo_plugins.rewards.boxes import last_boxed
from grpo_plugins.rewards.math_pool import compare
from grpo_plugins.rewards.reasoning import final_answer, without_tool_calls
from grpo_plugins.rewards.references import accepted_forms

_MOST_EXTRA_CHARACTERS = 1000


def math_reward(
    response: str, answer: Any, *, question: str = "", time_limit: float = 5.0, reasoning_opened: bool = False
) -> float:
    """1.0 if the last `\\boxed{...}` after any reasoning is a finished answer that equals `answer`; otherwise 0.0.

    `answer` is LaTeX, a number, true or false, a list of numbers, or a list of accepted texts.
    With the `question`, a copy of one of its formulas is no answer, and an option's letter stands for its text.
    No box scores 0, and so does a comparison that needs more than `time_limit` seconds of CPU time.
    `reasoning_opened` says that the prompt ended with a tag such as `<think>`. Safe to call from many threads at once.
    """
    require_extra("math", "math_verify")
    for name, text in [("response", response), ("question", question)]:
        if not isinstance(text, str):
            raise DataError(f"The {name} must be text, not {type(text).__name__}.")
    if not 0 < time_limit < math.inf:
        raise DataError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    forms = accepted_forms(answer)
    boxed = last_boxed(without_tool_calls(final_answer(response, reasoning_opened)))
    if not boxed:
        return 0.0
    forms = [form for form in forms if len(boxed) <= len(form) + _MOST_EXTRA_CHARACTERS]
    return float(any(compare(boxed, form, question, time_limit) for form in forms))
