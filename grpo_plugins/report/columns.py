"""Chooses the columns of `--table`: one for each benchmark and their average, unless `--columns` names others."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import numpy as np

from grpo_plugins.errors import DataError, suggest
from grpo_plugins.report import measures
from grpo_plugins.report.comparison import Comparison
from grpo_plugins.report.evaluations import sampling_conditions
from grpo_plugins.report.measures import Measure
from grpo_plugins.report.series import Series
from grpo_plugins.report.summary import Column, evaluated_column, evaluation_columns, held_out_columns, training_columns

AVERAGE = "Average"


def every_column(comparison: Comparison) -> list[Column]:
    averages = _averages(_benchmarks(comparison))
    return [*evaluation_columns(comparison), *averages, *training_columns(comparison)]


def paper_columns(comparison: Comparison) -> list[Column]:
    """Return the default columns. Runs that have no benchmark at all are shown by their training reward."""
    benchmarks = _benchmarks(comparison)
    titles = [*comparison.metrics, *(() if benchmarks else ["Reward"])]
    others = [column for column in training_columns(comparison) if column.measure.title in titles]
    return [*benchmarks, *_averages(benchmarks), *others] or every_column(comparison)


def chosen_columns(comparison: Comparison, names: Sequence[str]) -> list[Column]:
    """Return the columns that `--columns` names.

    A name is a benchmark, a figure such as pass@8, both as in aime/pass@8, `average` or `all`.
    """
    benchmarks = _benchmarks(comparison)
    by_name: dict[str, list[Column]] = defaultdict(list, all=every_column(comparison))
    for column in benchmarks:
        by_name[column.benchmark.casefold()].append(column)
    for column in [*_every_result(comparison), *training_columns(comparison)]:
        # The results of `eval` come first, and hide the held-out scores of the same name.
        for name in (column.measure.title, f"{column.benchmark}/{column.measure.title}")[: 1 + bool(column.benchmark)]:
            same = by_name[name.casefold()]
            if not same or bool(same[0].eval_key) == bool(column.eval_key):
                same.append(column)
    by_name[AVERAGE.casefold()] = []
    chosen: list[Column] = []
    for name in (name.strip().casefold() for name in names):
        if name not in by_name:
            figures = ", ".join(known for known in by_name if "/" not in known)
            raise DataError(f"There is no column {name!r}. {suggest(name, by_name)} The names are: {figures}.")
        if name == AVERAGE.casefold():  # of the benchmarks that are shown, if any are
            shown = [column for column in benchmarks if any(column is other for other in chosen)]
            if not (averages := _averages(shown or benchmarks)):
                raise DataError("An average needs two benchmarks with an accuracy. Name them before `average`.")
            chosen += averages
        chosen += by_name[name]
    return chosen


def _every_result(comparison: Comparison) -> list[Column]:
    results = measures.evaluated(comparison.runs).items()
    return [evaluated_column(source, key, each) for source, by_key in results for key, each in by_key.items()]


def _benchmarks(comparison: Comparison) -> list[Column]:
    """Return one figure for each source: from `eval`, or if nothing was evaluated, from the runs' own validation."""
    if results := measures.evaluated(comparison.runs):
        keys = {source: measures.main_score(source, by_key) for source, by_key in results.items()}
        return [evaluated_column(source, key, results[source][key]) for source, key in keys.items() if key]
    first: dict[str, Column] = {}
    for column in held_out_columns(comparison):
        first.setdefault(column.source, column)
    return list(first.values())


def _averages(benchmarks: Sequence[Column]) -> list[Column]:
    """Average the accuracies. If a benchmark was measured in several ways, each way has an average of its own."""
    accuracies = [column for column in benchmarks if column.is_share]
    measured_twice = _has_repeats(accuracies)
    groups = defaultdict(list)
    for column in accuracies:
        groups[_way(column) if measured_twice else ""].append(column)
    averages = []
    for parts in groups.values():
        difference = max(part.source.removeprefix(part.benchmark) for part in parts)
        # Without a difference to name, an average of some benchmarks would pass for that of all.
        if len(parts) > 1 and not _has_repeats(parts) and (difference or not measured_twice):
            averages.append(_average(f"{AVERAGE}{difference}", parts))
    return [column for column in averages if column.measure.series]


def _has_repeats(columns: Sequence[Column]) -> bool:
    return len({column.benchmark for column in columns}) < len(columns)


def _way(column: Column) -> str:
    """Return a text that is equal for columns which were sampled alike."""
    for found in next(iter(column.measure.series)).evaluations:
        if column.source in found.sources:
            return str(sampling_conditions(found.sampling))
    return column.source.removeprefix(column.benchmark)


def _average(title: str, parts: list[Column]) -> Column:
    """Return the average of several columns. A run has one at the steps where it has every benchmark."""
    series = {}
    for run in parts[0].measure.series:
        if all(run in part.measure.series for part in parts):
            lines = [part.measure.series[run] for part in parts]
            steps = reduce(np.intersect1d, (line.x for line in lines))
            if len(steps):
                series[run] = Series(steps, np.mean([np.interp(steps, *line) for line in lines], axis=0))
    return Column(Measure(title, series), eval_key=parts[0].eval_key, parts=tuple(parts))
