"""Refuses to grade by the math reward, unasked, problems that are of another kind."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from grpo_plugins.errors import DataError
from grpo_plugins.evaluation.problems import SOURCE_COLUMN

# Code, a list of tests, a JSON object, or a sentence of eight words or more.
_NO_ANSWER = re.compile(r"\b(assert|def|return|import)\s|\{\s*[\"']\w+[\"']\s*:|(\b[^\W\d_]{2,}[,.]?\s+){8}")


def require_math(problems: pa.Table, tasks: Collection[str]) -> None:
    """Refuse a source in which most rows do not look like math. `tasks` are the names that --task takes."""
    sizes, signs = Counter[str](), dict[str, list[str]]()
    for row in problems.to_pylist():
        sizes[row[SOURCE_COLUMN]] += 1
        if sign := _sign_of_another_kind(row, tasks):
            signs.setdefault(row[SOURCE_COLUMN], []).append(sign)
    for source, found in signs.items():
        if 2 * len(found) > sizes[source]:
            raise DataError(
                f"The problems of {source} do not look like math ({found[0]}), and the math reward would mark them "
                f"wrong. Name the reward with --task ({', '.join(tasks)}), or with reward.custom_reward_function.path "
                "and .name."
            )


def _sign_of_another_kind(row: dict[str, Any], tasks: Collection[str]) -> str | None:
    if row["data_source"] != "math" and row["data_source"] in tasks:
        return f"their data_source is {row['data_source']}"
    if row.get("ability") and "math" not in str(row["ability"]).lower():
        return f"their ability is {row['ability']!r}"
    reference = str((row.get("reward_model") or {}).get("ground_truth"))
    return f"a reference is {reference!r:.60}" if _NO_ANSWER.search(reference[:2000]) else None
