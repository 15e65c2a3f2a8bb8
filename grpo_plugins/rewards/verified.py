"""The math and constraint graders as plugins."""

import json
from typing import Any

from grpo_plugins.api.sample import Sample
from grpo_plugins.api.traits import declare
from grpo_plugins.errors import DataError
from grpo_plugins.extras import require_extra
from grpo_plugins.rewards.constraints import constraint_reward, validate_constraints
from grpo_plugins.rewards.math_answer import math_reward
from grpo_plugins.rewards.references import accepted_forms


def parse_constraints(ground_truth: str) -> tuple[list[str], list[dict[str, Any]]]:
    """The validated ids and arguments in the JSON text `{"instruction_id_list": [...], "kwargs": [{...}, ...]}`."""
    try:
        given = json.loads(ground_truth)
        ids, kwargs = given["instruction_id_list"], given["kwargs"]
    except (ValueError, TypeError, KeyError):
        raise DataError(
            'The ground truth must be the JSON text {"instruction_id_list": [...], "kwargs": [{...}, ...]}, '
            f"not {ground_truth!r:.200}."
        ) from None
    validate_constraints(ids, kwargs)
    return ids, kwargs


@declare(check=lambda options: require_extra("math", "math_verify"), check_reference=accepted_forms)
def math(response: str, reference: Any, sample: Sample) -> dict[str, float]:
    """1 if the last boxed answer equals the reference, else 0."""
    score = math_reward(response, reference, question=sample.question)
    return {"score": score, "acc": score}


@declare(check_reference=parse_constraints)
def constraints(response: str, reference: str, sample: Sample) -> dict[str, float]:
    """The share of the prompt's constraints that the response meets.

    `acc` is 1 only if it meets all of them.
    """
    ids, kwargs = parse_constraints(reference)
    score = constraint_reward(response, ids, kwargs, question=sample.question)
    return {"score": score, "acc": float(score == 1), "n_constraints": len(ids)}
