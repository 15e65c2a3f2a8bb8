"""Whether a response's last boxed answer equals the reference answer."""

import math
import re
from numbers import Real

from grpo_plugins.errors import DataError
from grpo_plugins.extras import require_extra
from grpo_plugins.rewards.math_pool import compare

_BOX_OPENING = re.compile(r"\\(?:boxed|fbox)\s*+\{")
_BRACE_OR_ESCAPE = re.compile(r"[{}]|\\.")


def math_reward(response: str, answer: str | float, *, time_limit: float = 5.0) -> float:
    """1.0 if the last `\\boxed{...}` equals `answer`, which is bare LaTeX or a number; otherwise 0.0.

    No box scores 0, and so does a comparison that needs more than `time_limit` seconds of CPU time.
    Safe to call from many threads at once.
    """
    require_extra("math", "math_verify")
    if not isinstance(response, str):
        raise DataError(f"The response must be text, not {type(response).__name__}.")
    if not 0 < time_limit < math.inf:
        raise DataError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    reference = _reference_text(answer)
    boxed = last_boxed(response)
    return float(compare(boxed, reference, time_limit)) if boxed else 0.0


def last_boxed(text: str) -> str | None:
    """The content of the last box, or None if there is none or it never closes."""
    start = max((opening.end() for opening in _BOX_OPENING.finditer(text)), default=None)
    if start is None:
        return None
    depth = 1
    for token in _BRACE_OR_ESCAPE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return text[start : token.start()].strip()
    return None


def _reference_text(answer: object) -> str:
    if isinstance(answer, str) and answer.strip():
        return last_boxed(answer) or answer.strip()
    if isinstance(answer, Real) and math.isfinite(answer):
        return str(answer).upper()  # latex2sympy reads 1E-07 as a number, but the e of 1e-07 as Euler's.
    raise DataError(f"The reference answer must be LaTeX text or a finite number, not {answer!r:.80}.")
