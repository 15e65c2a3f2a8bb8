"""The metrics of each data source."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

from grpo_plugins.hosts.common.outcomes import tied_at


class GroupTotals(NamedTuple):
    """What is kept of one prompt's samples, whether or not the group is then trained on."""

    source: str
    failed: int
    values: dict[str, list[float]]
    """The numbers that each metric is a mean of, by the metric's name."""


def group_totals(
    source: str, failed: int, rewards: Sequence[float], lengths: Sequence[int], reported: Sequence[Mapping[str, Any]]
) -> GroupTotals:
    """Return what is kept of a group. Each sequence has an entry for each sample that was scored."""
    values = defaultdict[str, list[float]](list)
    if rewards:
        values.update(reward=list(rewards), length=list(lengths), tied_share=[float(tied_at(rewards) is not None)])
    for parts in reported:
        for name, value in parts.items():
            if name != "score" and isinstance(value, Real) and math.isfinite(value):
                values["accuracy" if name == "acc" else f"reward/{name}"].append(float(value))
    return GroupTotals(source, failed, dict(values))


def source_metrics(groups: Iterable[GroupTotals]) -> dict[str, float]:
    failed, values = defaultdict[str, float](float), defaultdict[str, list[float]](list)
    for group in groups:
        failed[f"grpo/source/{group.source}/failed_rows"] += group.failed
        for name, numbers in group.values.items():
            values[f"grpo/source/{group.source}/{name}"] += numbers
    return failed | {name: fmean(numbers) for name, numbers in values.items()}
