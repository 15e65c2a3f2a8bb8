"""The figures that arms are compared by. Each is the mean over an arm's seeds, at a step that all of them have."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from grpo_plugins.report import measures
from grpo_plugins.report.alike import REWARD, VALIDATION, alike_runs, qualified
from grpo_plugins.report.arms import Arm
from grpo_plugins.report.comparison import Comparison
from grpo_plugins.report.drawing import compact
from grpo_plugins.report.evaluations import MEAN_REWARD
from grpo_plugins.report.intervals import Difference, difference
from grpo_plugins.report.measures import Measure
from grpo_plugins.report.runs import Run
from grpo_plugins.report.series import last_shared_step

LAST_SHARE = 0.1
TITLES = {
    MEAN_REWARD: "Mean reward",
    "mean_length": "Length",
    "truncated_share": "Truncated",
    "failed_share": "Failed",
}
SCORES = re.compile(r"(pass|avg)@\d+|Held-out (accuracy|reward)|Mean reward|Reward")
SHARES = re.compile(r"(pass|avg)@\d+|Held-out accuracy|Truncated|Failed|Tied share")


@dataclass(frozen=True)
class Figure:
    step: float
    values: dict[Run, float]
    caveats: list[str] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return float(np.mean(list(self.values.values())))

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.values.values()) if len(self.values) > 1 else None


@dataclass(frozen=True)
class Column:
    measure: Measure
    source: str = ""
    last_share: float = 0
    """The share of the steps that are averaged, counted from the end. 0 is the last step alone."""
    eval_key: str = ""
    """For a result of `eval`, its key there."""
    counts: bool = False
    benchmark: str = ""
    """The source's name, without what was added to tell unlike results apart."""
    parts: tuple["Column", ...] = ()
    """The columns that this one averages."""

    @property
    def is_score(self) -> bool:
        """Whether more is better."""
        return bool(self.parts or SCORES.fullmatch(self.measure.title))

    @property
    def is_share(self) -> bool:
        return bool(self.parts or SHARES.fullmatch(self.measure.title))

    @cached_property
    def _decimals(self) -> int | None:
        """One precision for the whole column. None if its values are too small or too large for that."""
        if self.counts:
            return 0
        size = max(abs(series.y[-1]) for series in self.measure.series.values())
        if size == 0 or 0.01 <= size < 10:
            return 3
        if 10 <= size < 100:
            return 1
        return 0 if 100 <= size < 1e7 else None

    def text(self, value: float, signed: bool = False) -> str:
        text = compact(value) if self._decimals is None else f"{value:,.{self._decimals}f}"
        return f"+{text}" if signed and value > 0 else text

    def interval_text(self, interval: tuple[float, float], signed: bool = False) -> str:
        return f"[{self.text(interval[0], signed)}, {self.text(interval[1], signed)}]"

    def figure(self, arm: Arm) -> Figure | None:
        found = self._last(arm.runs, np.inf if self.eval_key else arm.last_step)
        if found and found.step != arm.last_step:
            found.caveats.append(f"at step {found.step:,.0f}")
        if found and len(found.values) < len(arm.runs):
            found.caveats.append(f"{len(found.values)} of {len(arm.runs)} seeds")
        return found

    def difference(self, arm: Arm, baseline: Arm) -> Difference | None:
        """Return an arm's difference from the baseline.

        Training is compared at one step, and evaluations at the checkpoints that the user chose.
        """
        ours, theirs = self.figure(arm), self.figure(baseline)
        if arm is baseline or not ours or not theirs:
            return None
        if ours.step == theirs.step:
            return difference(ours.values, theirs.values)
        if self.eval_key:
            found = difference(ours.values, theirs.values)
            found.caveats.append(f"step {ours.step:,.0f} against {theirs.step:,.0f}")
            return found
        if not (both := self._last([*ours.values, *theirs.values], min(ours.step, theirs.step))):
            return None
        found = difference(*({run: both.values[run] for run in side.values} for side in (ours, theirs)))
        found.caveats.append(f"both at step {both.step:,.0f}")
        return found

    def interval_over_problems(self, figure: Figure) -> tuple[float, float] | None:
        """Return `eval`'s own interval. For several seeds, each bound is their mean, which errs on the wide side."""
        bounds = [self._own_interval(run, figure.step) for run in figure.values]
        if not self.eval_key or any(each is None for each in bounds):
            return None
        low, high = np.mean(np.array(bounds), axis=0)
        return low, high

    def _own_interval(self, run: Run, step: float) -> tuple[float, float] | None:
        if not self.parts:
            results = (found.sources.get(self.source) for found in run.evaluations if found.step in (step, None))
            return next((scores.intervals.get(self.eval_key) for scores in results if scores), None)
        bounds = [part._own_interval(run, step) for part in self.parts]
        if any(each is None for each in bounds):
            return None
        # Benchmarks are independent, so their distances to each bound add in squares.
        means = np.array([np.interp(step, *part.measure.series[run]) for part in self.parts])
        below, above = np.linalg.norm(np.array(bounds) - means[:, None], axis=0) / len(means)
        return means.mean() - below, means.mean() + above

    def _last(self, runs: Sequence[Run], until: float) -> Figure | None:
        seeds = {run: self.measure.series[run] for run in runs if run in self.measure.series}
        end = last_shared_step([seed.select(seed.x <= until) for seed in seeds.values()])
        if end is None:
            return None
        start = end - max(1, self.last_share * end)
        return Figure(end, {run: float(y[(x > start) & (x <= end)].mean()) for run, (x, y) in seeds.items()})


def held_out_columns(comparison: Comparison) -> list[Column]:
    """Arms that were not validated alike get columns of their own, so that none is measured against another."""
    columns = []
    for source in measures.data_sources(comparison.runs):
        arms = [arm for arm in comparison.arms if source in measures.data_sources(arm.runs)]
        for difference_text, runs in alike_runs(arms, VALIDATION).items():
            name = qualified(source, difference_text)
            columns += [Column(measure, name, benchmark=source) for measure in measures.held_out(runs, source)]
    return columns


def training_columns(comparison: Comparison) -> list[Column]:
    runs = comparison.runs
    columns = [Column(Measure("Rollouts", {run: run.rollouts for run in runs if run.rollouts}))]
    columns += [Column(measure, counts=True) for measure in measures.failed(runs)]
    columns += held_out_columns(comparison)
    reward = measures.reward(runs)[0]
    for difference_text, alike in alike_runs(comparison.arms, REWARD).items():
        series = {run: reward.series[run] for run in alike if run in reward.series}
        columns.append(Column(Measure(reward.title, series), difference_text, last_share=LAST_SHARE))
    averaged = measures.entropies(runs)
    averaged += [measures.titled(runs, name) for name in ("grpo/tied_share", "response_length/mean")]
    averaged += [measures.logged(name, runs, name) for name in comparison.metrics]
    columns += [Column(measure, last_share=LAST_SHARE) for measure in averaged]
    columns.append(Column(measures.titled(runs, "timing_s/step"), last_share=1))
    return [column for column in columns if column.measure.series]


def evaluation_columns(comparison: Comparison) -> list[Column]:
    """Each source has pass@1, pass@k at the largest k that all have, and the lengths.

    It has avg@n and the mean reward where they say more, and no pass@k where that means nothing.
    """
    columns = []
    for source, by_key in measures.evaluated(comparison.runs).items():
        keys = [MEAN_REWARD]
        if not measures.is_graded(source, by_key):
            passes = measures.pass_at_each_k(by_key)
            shared = [k for k, each in passes.items() if each.series.keys() == passes[min(passes)].series.keys()]
            others = [key for key in by_key if re.fullmatch(rf"avg@\d+|{MEAN_REWARD}", key)]
            keys = [f"pass@{k}" for k in dict.fromkeys(shared[:1] + shared[-1:])]
            keys += [key for key in others if not _repeats(by_key[key], by_key.get("pass@1"))]
        keys += ["mean_length", "truncated_share"]
        columns += [evaluated_column(source, key, by_key[key]) for key in keys if key in by_key]
    return columns


def evaluated_column(source: str, key: str, measure: Measure) -> Column:
    run = next(iter(measure.series))
    benchmark = next(found.sources[source].benchmark for found in run.evaluations if source in found.sources)
    return Column(Measure(TITLES.get(key, key), measure.series), source, eval_key=key, benchmark=benchmark)


def _repeats(measure: Measure, other: Measure | None) -> bool:
    if other is None or measure.series.keys() - other.series.keys():
        return False
    return all(np.isclose(series.y[-1], other.series[run].y[-1]) for run, series in measure.series.items())
