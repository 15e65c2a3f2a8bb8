"""verl's own client for a Sandbox Fusion server, as a reward that a source can name."""

import json
import threading
from functools import cache
from typing import Any

from grpo_plugins.api.options import Count
from grpo_plugins.api.traits import declare
from grpo_plugins.errors import DataError
from grpo_plugins.extras import require_extra

_SERVER_FAULTS = ("api_error", "sandbox_error")
_places = cache(threading.Semaphore)


def _read_cases(reference: Any) -> dict[str, Any]:
    try:
        cases = json.loads(reference) if isinstance(reference, str) else dict(reference)
        if cases.get("assert_case") or 0 < len(cases["inputs"]) == len(cases["outputs"]):
            return cases
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise DataError(f'The tests must be the JSON text {{"inputs": [...], "outputs": [...]}}, not {reference!r:.200}.')


@declare(
    check=lambda options: require_extra("verl", "verl"),
    check_reference=_read_cases,
    reference_columns=("input_output",),
    instruction="Write the complete Python code in one ```python block.",
)
def sandbox_fusion(
    response: str, reference: Any, *, url: str, timeout: Count = 10, memory_mb: Count = 1024, max_in_flight: Count = 64
) -> dict[str, float]:
    """The share of the tests passed on a Sandbox Fusion server, by verl's own client.

    Every test counts, where verl's default reward counts the first ten. A fault of the server leaves the row unscored.
    """
    from verl.utils.reward_score.sandbox_fusion import compute_score

    cases = _read_cases(reference)
    score, results = compute_score(url, _places(max_in_flight), memory_mb, response, cases, timeout=timeout)
    if any(result and result.get("status") in _SERVER_FAULTS for result in results):
        raise RuntimeError("the Sandbox Fusion server did not run every test")
    return {"score": score, "acc": float(score == 1)}
