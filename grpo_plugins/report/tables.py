"""The page's tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from grpo_plugins.report.arms import Arm, differing_keys
from grpo_plugins.report.comparison import Comparison
from grpo_plugins.report.runs import Run
from grpo_plugins.report.summary import Column

STEP_TIME = "timing_s/step"
# verl's timers inside `timing_s/step`. None contains another.
STAGES = {
    "Generation": ("gen",),
    "Reward model": ("reward",),
    "Old log-probs": ("old_log_prob",),
    "Reference": ("ref",),
    "Critic": ("values", "update_critic"),
    "Advantages": ("adv",),
    "Update": ("update_actor",),
    "Weight sync": ("update_weights",),
    "Checkpoint": ("save_checkpoint",),
}


@dataclass(frozen=True)
class Cell:
    text: str = ""
    details: tuple[str, ...] = ()
    bar: float | None = None
    strong: bool = False


@dataclass(frozen=True)
class Table:
    columns: list[Cell]
    rows: dict[int, list[Cell]]
    """Each arm's cells, by the arm's index."""


def compared(comparison: Comparison, columns: Sequence[Column]) -> tuple[Table, Table] | None:
    """The arms' figures, and their differences from the baseline."""
    if not columns:
        return None
    arms, baseline = comparison.arms, comparison.baseline
    figures = {Cell("Seeds"): [_seeds(arm) for arm in arms], Cell("Step"): [_last_step(arm) for arm in arms]}
    changes = {}
    for column in columns:
        head = Cell(column.measure.title, (column.source,) if column.source else ())
        figures[head] = [_figure(column, arm) for arm in arms]
        if baseline:
            changes[head] = [_change(column, arm, baseline) for arm in arms]
    return _table(figures, skip=2), _table(changes)


def _seeds(arm: Arm) -> Cell:
    return Cell(str(arm.seeds), (f"{len(arm.runs)} runs",) if arm.seeds < len(arm.runs) else ())


def _last_step(arm: Arm) -> Cell:
    longest = max(run.last_step for run in arm.runs)
    return Cell(f"{arm.last_step:,}", (f"longest {longest:,}",) if longest > arm.last_step else ())


def _figure(column: Column, arm: Arm) -> Cell:
    if not (figure := column.figure(arm)):
        return Cell()
    low, high = column.text(min(figure.values.values())), column.text(max(figure.values.values()))
    spread = [f"{low} to {high}"] if low != high else []
    if len(figure.values) == 1 and (own := column.interval_over_problems(figure)):
        spread = [column.interval_text(own)]
    return Cell(column.text(figure.mean), (*spread, *figure.caveats))


def _change(column: Column, arm: Arm, baseline: Arm) -> Cell:
    if not (found := column.difference(arm, baseline)):
        return Cell()
    details = [column.interval_text(found.interval, signed=True), *found.caveats] if found.interval else found.caveats
    return Cell(column.text(found.mean, signed=True), tuple(details), strong=found.excludes_zero)


def time_split(arms: Sequence[Arm]) -> Table:
    seconds = [_stage_seconds([run for run in arm.runs if STEP_TIME in run.series]) for arm in arms]
    longest = max(value for row in seconds for value in row.values())

    def cell(row: dict[str, float], stage: str) -> Cell:
        if not row[stage]:
            return Cell()
        return Cell(f"{row[stage]:,.2f} s", (f"{row[stage] / sum(row.values()):.0%}",), row[stage] / longest)

    return _table({Cell(stage): [cell(row, stage) for row in seconds] for stage in seconds[0]})


def _stage_seconds(seeds: Sequence[Run]) -> dict[str, float]:
    """Return each stage's seconds a step. They are spread over every step, since some stages run only now and then."""

    def per_step(*timers: str) -> float:
        logged = [(run, run.series.get(f"timing_s/{timer}")) for run in seeds for timer in timers]
        return sum(times.y.clip(0).sum() / len(run.series[STEP_TIME].x) / len(seeds) for run, times in logged if times)

    seconds = {stage: per_step(*timers) for stage, timers in STAGES.items()}
    return seconds | {"Other": max(0, per_step("step") - sum(seconds.values())), "Validation": per_step("testing")}


def differences(arms: Sequence[Arm]) -> dict[str, dict[str, list[int]]]:
    """For each setting that differs, the arms that have each value."""
    found: dict[str, dict[str, list[int]]] = {}
    for key, (index, arm) in product(differing_keys(arms), enumerate(arms)):
        if arm.settings:
            found.setdefault(key, {}).setdefault(arm.value(key), []).append(index)
    return found


def _table(columns: Mapping[Cell, list[Cell]], skip: int = 0) -> Table:
    """Build a table without its empty columns, and without the rows that are empty past their first `skip` cells."""
    filled = {head: cells for head, cells in columns.items() if any(cell.text for cell in cells)}
    rows = enumerate(map(list, zip(*filled.values(), strict=True)))
    return Table(list(filled), {index: row for index, row in rows if any(cell.text for cell in row[skip:])})
