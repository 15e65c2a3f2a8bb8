"""The page's sections: which charts each holds, and what a reader must know about them."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from grpo_plugins.report import measures
from grpo_plugins.report.alike import validation_notes
from grpo_plugins.report.comparison import Comparison
from grpo_plugins.report.curves import CELLS, Curve, pool
from grpo_plugins.report.drawing import K_AXIS, Chart, Ticks, draw, round_ticks
from grpo_plugins.report.measures import Measure
from grpo_plugins.report.runs import Run
from grpo_plugins.report.series import Series, last_shared_step

QUADRANTS = ("A > 0, ratio > 1", "A > 0, ratio < 1", "A < 0, ratio < 1", "A < 0, ratio > 1")
RATES = ("0-20", "20-40", "40-60", "60-80", "80-100")
KL = ("grpo/kl", "actor/kl_loss", "actor/reward_kl_penalty", "actor/ppo_kl")
# What has a chart elsewhere, and what only counts.
NOT_A_PLUGINS = re.compile(
    r"(actor/)?grpo/(gradient_mass/.*|val/.*|source/.*|clip_q[1-4]|reward|sampled_entropy|tied_share|filtered_share|kl"
    r"|truncated_share|rollouts(_total)?|last_step|optimizer_steps)",
    re.DOTALL,
)
MOST_PLUGIN_CHARTS = 40
MOST_K_TICKS = 8
FILTERED = ("grpo/filtered_share", "training/filter_groups/evicted_samples", "train/num_gen_batches")


@dataclass(frozen=True)
class Section:
    title: str
    about: str
    charts: list[Chart]
    notes: list[str]
    source: str = ""

    @property
    def arms(self) -> list[int]:
        return sorted({trace.arm for chart in self.charts for trace in chart.traces})


class Sections:
    def __init__(self, comparison: Comparison) -> None:
        self._arms, self._paths, self._asked_for = comparison.arms, comparison.paths, comparison.metrics
        self._evaluated = measures.evaluated(comparison.runs)
        self._runs = [run for run in comparison.runs if run.series]

    def __iter__(self) -> Iterator[Section]:
        sections = [self._failures(), self._chosen(), self._evaluation()]
        if self._runs:
            sections += map(self._held_out, measures.data_sources(self._runs))
            sections += [self._training(), *self._sources()]
            sections += [self._stability(), self._by_difficulty(), self._clipping(), self._plugins()]
        return (section for section in sections if section.charts or section.notes)

    def _failures(self) -> Section:
        counts = measures.failed(self._runs)
        about = (
            "Samples so far whose agent loop or reward failed, or gave no score. In training they are left out, and in "
            "validation they count as wrong. The run's verl.log has the causes."
        )
        return Section("Failed samples", about, self._each_by_steps(counts), [])

    def _sources(self) -> list[Section]:
        """Return a section for each source, or none for a single one, whose curves are those of the whole run."""
        found = measures.by_source(self._runs)
        about = "Over all that was sampled from this source, with any groups that dynamic sampling then dropped."
        sections = [Section(f"Source: {name}", about, self._each_by_steps(found[name]), [], name) for name in found]
        return sections if len(found) > 1 else []

    def _chosen(self) -> Section:
        chosen = [measures.logged(name, self._runs, name) for name in self._asked_for]
        notes = [note for measure in chosen for note in self._lacking(measure.title, measure.series)]
        return Section("Chosen metrics", "Those named with --metric.", self._each_by_steps(chosen), notes)

    def _evaluation(self) -> Section:
        charts = []
        for source, by_key in self._evaluated.items():
            passes = {} if measures.is_graded(source, by_key) else measures.pass_at_each_k(by_key)
            by_run: dict[Run, dict[int, Series]] = {}
            for k, measure in passes.items():
                for run, series in measure.series.items():
                    by_run.setdefault(run, {})[k] = series
            charts += self._by_k(f"pass@k on {source}", by_run)
            main = measures.main_score(source, by_key)
            if main and any(len(series.x) > 1 for series in by_key[main].series.values()):
                charts += self._by_steps([Measure(f"{main.replace('_', ' ')} on {source}", by_key[main].series)])
        about = "pass@k is the chance that at least one of k samples is right, at each arm's last evaluated checkpoint."
        return Section("Evaluation by k", about, charts, [])

    def _held_out(self, source: str) -> Section:
        scores = measures.held_out(self._runs, source)
        charts = [chart for score in scores for chart in self._by_steps_and_rollouts(score)]
        about = "The mean score of the validation samples."
        passes = {run: run.pass_at_k[source] for run in self._runs if source in run.pass_at_k}
        if by_k := self._by_k("Last pass@k, by k", passes):
            charts += by_k
            about += " pass@k is the chance that at least one of k samples is right."
        notes = [note for score in scores for note in self._lacking(score.title, score.series)]
        validated = {run for score in scores for run in score.series}
        notes += self._uncounted(validated)
        notes += validation_notes([arm for arm in self._arms if validated.intersection(arm.runs)])
        return Section(f"Held out: {source}", about, charts, notes, source)

    def _training(self) -> Section:
        reward, reward_name = measures.reward(self._runs)
        sampled, stock = entropies = measures.entropies(self._runs)
        tied = measures.titled(self._runs, "grpo/tied_share")
        dropped = measures.titled(self._runs, "grpo/filtered_share")
        meanings = [
            (reward, f"Reward is the mean over a step's rows ({reward_name})."),
            (sampled, "Sampled entropy is the mean -log probability of the sampled tokens (grpo/sampled_entropy)."),
            (stock, "verl's entropy is that of the learner's whole distribution (actor/entropy)."),
            (tied, "A group is tied if its rewards are all equal."),
        ]
        charts = self._by_steps_and_rollouts(reward) + self._by_steps(entropies)
        charts += self._by_steps([tied, dropped], from_zero=True)

        notes = self._lacking("Reward", reward.series) + self._uncounted(reward.series)
        notes += self._lacking("Entropy", sampled.series | stock.series) + self._lacking("The tied share", tied.series)
        if sampled.series and stock.series:
            notes.append("Not every run has sampled entropy. The two kinds are different measures, so are drawn apart.")
        filtering = [run for run in self._runs if any(name in run.series for name in FILTERED)]
        notes += self._note(
            "Reward, entropy and tied share cover only the groups that dynamic sampling kept", filtering
        )
        return Section("Training", " ".join(text for measure, text in meanings if measure.series), charts, notes)

    def _stability(self) -> Section:
        names = ("response_length/mean", "grpo/truncated_share", "actor/grad_norm", *KL)
        length, cut, norm, *kls = (measures.titled(self._runs, name) for name in names)
        about = (
            "The mean response length in tokens, the share that was cut off at the limit, the gradient's norm before "
            "clipping, and each KL that was logged. Only a run with a KL term measures its distance from the "
            "reference model."
        )
        notes = self._lacking(length.title, length.series) + self._lacking(norm.title, norm.series)
        return Section("Length, gradient and KL", about, self._each_by_steps([length, cut, norm, *kls]), notes)

    def _plugins(self) -> Section:
        logged = {name.removeprefix("actor/") for run in self._runs for name in run.series}
        varying, constant = [], []
        for name in sorted(name for name in logged if name.startswith("grpo/") and not NOT_A_PLUGINS.fullmatch(name)):
            measure = measures.logged(name, self._runs, f"actor/{name}", name)
            values = np.concatenate([series.y for series in measure.series.values()])
            if len(values) > len(measure.series) and values.min() == values.max():
                constant.append(f"{name} = {values[0]:g}")
            else:
                varying.append(measure)
        notes = [f"The same at every step: {', '.join(constant)}."] if constant else []
        if left_out := varying[MOST_PLUGIN_CHARTS:]:
            notes.append(f"Name these with --metric to draw them: {', '.join(other.title for other in left_out)}.")
        about = "Every other grpo/ metric, which includes whatever a plugin reports."
        charts = self._each_by_steps(varying[:MOST_PLUGIN_CHARTS])
        return Section("From the method and its plugins", about, charts, notes)

    def _by_difficulty(self) -> Section:
        shares = [measures.logged(f"{rates}% solved", self._runs, f"grpo/gradient_mass/{rates}") for rates in RATES]
        about = "The share of a step's loss-weighted |advantage| that comes from groups with each solve rate."
        notes = self._lacking("Gradient mass", {run for share in shares for run in share.series})
        return Section("Gradient mass by difficulty", about, self._by_steps(shares, from_zero=True), notes)

    def _clipping(self) -> Section:
        quadrants = [
            measures.logged(f"Q{number}: {meaning}", self._runs, f"actor/grpo/clip_q{number}", f"grpo/clip_q{number}")
            for number, meaning in enumerate(QUADRANTS, start=1)
        ]
        split = {run for quadrant in quadrants for run in quadrant.series}
        stock = measures.titled(self._runs, "actor/pg_clipfrac")
        about = "The share of trained tokens that were clipped, by the sign of the advantage A and the policy ratio."
        if stock.series.keys() - split:
            quadrants.append(stock)
            about += " For a PPO loss, verl's pg_clipfrac is Q1 + Q3."
        notes = self._lacking("The split by quadrant", split)
        return Section("Clip quadrants", about, self._by_steps(quadrants, from_zero=True), notes)

    # Charts

    def _by_steps(self, related: Sequence[Measure], from_zero: bool = False) -> list[Chart]:
        return self._charts([(measure, "steps") for measure in related], from_zero)

    def _each_by_steps(self, unrelated: Sequence[Measure]) -> list[Chart]:
        return [chart for measure in unrelated for chart in self._by_steps([measure])]

    def _by_steps_and_rollouts(self, measure: Measure) -> list[Chart]:
        moved = {run: found for run, series in measure.series.items() if (found := run.against_rollouts(series))}
        return self._charts([(measure, "steps"), (Measure(f"{measure.title}, by rollouts", moved), "rollouts")])

    def _by_k(self, title: str, by_run: Mapping[Run, Mapping[int, Series]]) -> list[Chart]:
        """pass@k against k, at the last step that an arm's seeds share."""
        by_log_k, ks = {}, set[int]()
        for arm in self._arms:
            passes = {run: by_run[run] for run in arm.runs if run in by_run}
            step = last_shared_step([by_k[min(by_k)] for by_k in passes.values()])
            if step is None:
                continue
            for run, by_k in passes.items():
                points = {k: series.y[series.x == step][0] for k, series in sorted(by_k.items()) if step in series.x}
                by_log_k[run] = Series(np.log2(list(points)), np.array(list(points.values())))
                ks |= points.keys()
        if len(ks) < 2:
            return []
        ticks = [(0.0, "1")]
        for k in sorted(ks):
            if math.log2(k) - ticks[-1][0] >= math.log2(max(ks)) / MOST_K_TICKS:
                ticks.append((math.log2(k), str(k)))
        return self._charts([(Measure(title, by_log_k), K_AXIS)], x_ticks=ticks)

    def _charts(
        self, panels: Sequence[tuple[Measure, str]], from_zero: bool = False, x_ticks: Ticks = ()
    ) -> list[Chart]:
        """One chart for each measure that any run has, with the title of its x axis. They share a y axis."""
        pooled = [(measure.title, axis, *self._pool(measure)) for measure, axis in panels if measure.series]
        if not pooled:
            return []
        y = np.concatenate([line.y for *_, curves, _ in pooled for curve in curves.values() for line in curve.lines()])
        y_ticks = round_ticks(min(y.min(), 0) if from_zero else y.min(), y.max())
        return [
            draw(title, axis, curves, x_ticks or round_ticks(0, end, whole=True), y_ticks, end)
            for title, axis, curves, end in pooled
        ]

    def _pool(self, measure: Measure) -> tuple[dict[int, Curve], float]:
        end = max(1, *(series.x[-1] for series in measure.series.values()))
        seeds = ([measure.series[run] for run in arm.runs if run in measure.series] for arm in self._arms)
        return {index: pool(found, end / CELLS) for index, found in enumerate(seeds) if found}, end

    # Notes

    def _lacking(self, what: str, present: Collection[Run]) -> list[str]:
        if not present:
            return [f"{what} is in no run's log."]
        return self._note(f"{what} is not in the log of", [run for run in self._runs if run not in present])

    def _uncounted(self, drawn: Collection[Run]) -> list[str]:
        reason = "Not drawn against rollouts, since the log does not say how many were sampled"
        return self._note(reason, [run for run in drawn if not run.rollouts])

    def _note(self, text: str, runs: Collection[Run]) -> list[str]:
        names = []
        for arm in self._arms:
            members = [run for run in arm.runs if run in runs]
            whole = members == arm.runs
            names += [arm.label] if whole else [f"{self._paths[run]} of {arm.label}" for run in members]
        return [f"{text}: {'; '.join(names)}."] if names else []
