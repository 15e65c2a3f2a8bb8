"""The table that a paper prints: the base model and the arms, in percent, with intervals, and the best in bold."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from grpo_plugins.core.metrics_log import HELD_OUT
from grpo_plugins.report.alike import VALIDATION, alike_runs
from grpo_plugins.report.arms import Arm
from grpo_plugins.report.comparison import Comparison
from grpo_plugins.report.evaluations import MEAN_REWARD
from grpo_plugins.report.intervals import CONFIDENCE, seed_interval
from grpo_plugins.report.runs import PASS_AT_K, Run
from grpo_plugins.report.series import Series
from grpo_plugins.report.settings import as_text
from grpo_plugins.report.summary import Column, Figure
from grpo_plugins.toys.assets import toy_name

BASE = "base model"
MODEL = "actor_rollout_ref.model.path"
SAMPLING = "actor_rollout_ref.rollout.val_kwargs"
OVER_PROBLEMS = "†"
MANY_BENCHMARKS = 4
"""The number of benchmarks from which a label in each heading would make the table too wide for a page."""


@dataclass(frozen=True)
class Entry:
    text: str = ""
    detail: str = ""
    """An interval or a remark, in smaller type where the format has any."""
    bold: bool = False


@dataclass(frozen=True)
class PaperTable:
    head: list[Entry]
    rows: list[list[Entry]]
    notes: list[str]


def with_base_models(comparison: Comparison) -> Comparison:
    """Add a row for each base model.

    If nothing was evaluated, the runs' validation before their first step stands for the base model.
    """
    if any(run.evaluations for run in comparison.runs):
        return comparison
    by_model = defaultdict(list)
    for arm in comparison.arms:
        if arm.settings:
            by_model[arm.value(MODEL)].append(arm)
    bases = []
    for model, arms in by_model.items():
        for runs in alike_runs(arms, VALIDATION).values():
            scores = defaultdict(list)
            for name, series in (pair for run in runs for pair in run.series.items()):
                if series.x[0] == 0 and (HELD_OUT.match(name) or PASS_AT_K.match(name)):
                    scores[name].append(series.y[0])
            if scores:
                first = {name: Series(np.zeros(1), np.mean(values, keepdims=True)) for name, values in scores.items()}
                settings = next(arm.settings for arm in arms if runs[0] in arm.runs)
                bases.append(Arm([Run(runs[0].path, first, settings)], model, settings))
    return replace(comparison, arms=[*bases, *comparison.arms])


def paper_table(comparison: Comparison, columns: Sequence[Column]) -> PaperTable:
    shown = [arm for arm in comparison.arms if any(column.figure(arm) for column in columns)]
    trained = [arm for arm in shown if arm.last_step]
    arms = [*(arm for arm in shown if not arm.last_step), *trained]
    labels = _labels(arms, comparison.arms)
    cells = [_column_entries(column, arms) for column in columns]
    # What all arms share is said once, under the table.
    facts = {"Seeds": [str(arm.seeds) for arm in trained], "Step": [f"{arm.last_step:,}" for arm in trained]}
    varying = {title: dict(zip(trained, texts, strict=True)) for title, texts in facts.items() if len(set(texts)) > 1}
    rows = []
    for arm in arms:
        own = [Entry(texts.get(arm, "")) for texts in varying.values()]
        rows.append([Entry(labels[arm]), *own, *(entries[arm] for entries in cells)])
        if (baseline := comparison.baseline) and arm is not baseline and arm in trained:
            changes = [_change(column, arm, baseline) for column in columns]
            rows.append([Entry(f"minus {labels.get(baseline, baseline.label)}"), *(Entry() for _ in own), *changes])
    head = [Entry("Arm"), *map(Entry, varying), *(_heading(column, arms) for column in columns)]

    details = [entry.detail for entries in cells for entry in entries.values()]
    shared = [f"{title}: {texts[0]}." for title, texts in facts.items() if len(set(texts)) == 1]
    if any(column.is_share and column.is_score for column in columns):
        shared.insert(0, "Accuracy in percent.")
    ways = [entry.detail for entry in head if entry.detail]
    if len(ways) == sum(bool(column.benchmark) for column in columns) >= MANY_BENCHMARKS and len(set(ways)) == 1:
        head, shared = [Entry(entry.text) for entry in head], [f"All {ways[0]}.", *shared]
    return PaperTable(head, rows, list(filter(None, [" ".join(shared), _about_intervals(details)])))


def _about_intervals(details: Sequence[str]) -> str:
    kinds = []
    if any("]" in detail and OVER_PROBLEMS not in detail for detail in details):
        kinds.append("over seeds")
    if any(OVER_PROBLEMS in detail for detail in details):
        kinds.append(f"{OVER_PROBLEMS} over problems")
    return f"{CONFIDENCE:.0%} intervals: {'; '.join(kinds)}." if kinds else ""


def _labels(shown: Sequence[Arm], every: Sequence[Arm]) -> dict[Arm, str]:
    """Return each arm's label.

    A model that some arm began with is called the base model, with its name if there are several.
    """
    starts = {_place(arm.value(MODEL)) for arm in every if arm.settings and arm.last_step}
    labels = {arm: arm.label for arm in shown}
    for arm in shown:
        if not arm.last_step and _place(arm.label) in starts:
            labels[arm] = BASE if len(starts) == 1 else f"{BASE} {arm.label}"
    return labels


def _place(model: str) -> str:
    return model if model.startswith("toy:") else toy_name(model) or os.path.realpath(os.path.expanduser(model))


def _heading(column: Column, arms: Sequence[Arm]) -> Entry:
    title = column.measure.title + (" (%)" if column.is_share and not column.is_score else "")
    if not column.benchmark:
        return Entry(title, column.source)
    ways = {_sampling(column, arm, run) for arm in arms for run in arm.runs if run in column.measure.series}
    temperatures, counts = ({way[place] for way in ways if way} for place in (0, 1))
    if column.eval_key == "pass@1" or title == "Held-out accuracy":
        title = "" if temperatures == {"0"} else f"avg@{min(counts)}" if len(counts) == 1 else "pass@1"
    elif column.eval_key == MEAN_REWARD or title == "Held-out reward":
        title = "mean reward"
    way = "" if len(temperatures) != 1 else "greedy" if temperatures == {"0"} else f"T={min(temperatures)}"
    difference = column.source.removeprefix(column.benchmark).strip(" []")
    if difference.removeprefix("val_kwargs.") == f"temperature={min(temperatures, default='')}":
        difference = ""  # the label says it already
    return Entry(column.benchmark, ", ".join(filter(None, [title, way, difference])))


def _sampling(column: Column, arm: Arm, run: Run) -> tuple[str, str] | None:
    """Return the temperature and the number of samples, where they are known."""
    if column.eval_key:
        found = next(each for each in reversed(run.evaluations) if column.source in each.sources)
        return (as_text(found.sampling["temperature"]), str(found.n)) if "temperature" in found.sampling else None
    temperature = arm.value(f"{SAMPLING}.temperature")
    return None if temperature == "null" else (temperature, arm.value(f"{SAMPLING}.n"))


def _column_entries(column: Column, arms: Sequence[Arm]) -> dict[Arm, Entry]:
    figures = {arm: figure for arm in arms if (figure := column.figure(arm))}
    entries = dict.fromkeys(arms, Entry())
    compared = column.is_score and len(figures) > 1
    best = _number(column, max(figure.mean for figure in figures.values())) if compared else None
    for arm, figure in figures.items():
        text = _number(column, figure.mean)
        entries[arm] = Entry(text, _detail(_interval(column, figure), figure.caveats), bold=text == best)
    return entries


def _interval(column: Column, figure: Figure) -> str:
    if found := seed_interval(figure.values):
        return _bounds(column, np.clip(found, 0, 1) if column.is_share else found)
    if found := column.interval_over_problems(figure):
        return _bounds(column, found) + OVER_PROBLEMS
    return ""


def _change(column: Column, arm: Arm, baseline: Arm) -> Entry:
    if not (change := column.difference(arm, baseline)):
        return Entry()
    interval = _bounds(column, change.interval, signed=True) if change.interval else ""
    return Entry(_number(column, change.mean, signed=True), _detail(interval, change.caveats))


def _number(column: Column, value: float, signed: bool = False) -> str:
    if not column.is_share:
        return column.text(value, signed)
    percent = round(100 * value, 1) + 0.0  # adding 0 turns -0 into 0
    return f"{percent:+.1f}" if signed and percent else f"{percent:.1f}"


def _bounds(column: Column, bounds: Sequence[float] | np.ndarray, signed: bool = False) -> str:
    return f"[{_number(column, bounds[0], signed)}, {_number(column, bounds[1], signed)}]"


def _detail(interval: str, caveats: list[str]) -> str:
    return f"{interval} ({', '.join(caveats)})".strip() if caveats else interval
