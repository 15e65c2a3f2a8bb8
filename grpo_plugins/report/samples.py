"""What the page shows of each run's inside: the signs that it went wrong, and some of its stored samples."""

from dataclasses import dataclass
from itertools import islice

from grpo_plugins.errors import DataError
from grpo_plugins.inspection.samples import Group, fitted, read_groups, stored_steps
from grpo_plugins.inspection.text import visible
from grpo_plugins.report.comparison import Comparison
from grpo_plugins.report.runs import Run

PAGE_BYTES, STEP_BYTES, LEAST_STEP_BYTES = 2 << 20, 128 << 10, 8 << 10
GROUPS = 6
"""The most groups shown of a step. A run that stores every row has more."""


@dataclass(frozen=True)
class ShownStep:
    arm: int
    run: Run
    step: int
    groups: list[Group]
    problem: str = ""


def shown_steps(comparison: Comparison) -> list[ShownStep]:
    """The first and last step of each arm's first run, and of any run with a warning, with the step of that."""
    wanted = []
    for index, arm in enumerate(comparison.arms):
        stored = {run: files for run in arm.runs if (files := stored_steps(run.path))}
        for place, (run, files) in enumerate(stored.items()):
            if place == 0 or run.signs:
                steps = {min(files), max(files), *(sign.step for sign in run.signs[:1])} & files.keys()
                wanted += [(index, run, step, files[step]) for step in sorted(steps)]
    shown, budget = [], min(max(PAGE_BYTES // max(len(wanted), 1), LEAST_STEP_BYTES), STEP_BYTES)
    for index, run, step, path in wanted:
        try:
            groups = fitted(list(islice(read_groups(path), GROUPS)), budget)
            shown.append(ShownStep(index, run, step, [group.with_texts(visible) for group in groups]))
        except DataError as error:  # the charts are still worth having
            shown.append(ShownStep(index, run, step, [], str(error)))
    return shown
