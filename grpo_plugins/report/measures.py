"""What the page compares, and which logged metric gives each quantity."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from grpo_plugins.report.evaluations import MEAN_REWARD
from grpo_plugins.report.runs import FAILED, FAILED_IN_VALIDATION, Run
from grpo_plugins.report.series import Series

TITLES = {
    "grpo/tied_share": "Tied share",
    "grpo/filtered_share": "Groups dropped",
    "response_length/mean": "Response length",
    "grpo/truncated_share": "Truncated share",
    "actor/grad_norm": "Gradient norm",
    "grpo/kl": "KL to the reference",
    "actor/kl_loss": "verl's KL loss",
    "actor/reward_kl_penalty": "verl's KL in the reward",
    "actor/ppo_kl": "KL to the old policy",
    "actor/pg_clipfrac": "verl's actor/pg_clipfrac",
    "timing_s/step": "Seconds a step",
}
OF_A_SOURCE = {
    "reward": "Reward",
    "accuracy": "Accuracy",
    "length": "Length",
    "tied_share": "Tied share",
    "failed_rows": "Failed samples",
    "share": "Share of the batch",
}
SOURCE_METRIC = re.compile(rf"grpo/source/(.+?)/({'|'.join(OF_A_SOURCE)}|reward/.+)$", re.DOTALL)
METRICS = "|".join(["(actor/)?grpo/|actor/entropy$|critic/score/mean|val-core/|timing_s/", *(f"{n}$" for n in TITLES)])
"""The metrics that are read from a log."""


@dataclass(frozen=True)
class Measure:
    title: str
    series: dict[Run, Series]
    """The series of each run that logged this measure."""


def logged(title: str, runs: Sequence[Run], *names: str) -> Measure:
    """Return a logged metric as a measure. `names` are its spellings."""
    return Measure(title, {run: run.series[name] for run in runs for name in names if name in run.series})


def titled(runs: Sequence[Run], name: str) -> Measure:
    return logged(TITLES[name], runs, name)


def reward(runs: Sequence[Run]) -> tuple[Measure, str]:
    """Return the training reward, and its metric's name. Recipes log verl's metric too, so one name serves all runs."""
    ours = all("grpo/reward" in run.series for run in runs if "critic/score/mean" in run.series)
    name = "grpo/reward" if ours else "critic/score/mean"
    return logged("Reward", runs, name), name


def entropies(runs: Sequence[Run]) -> list[Measure]:
    """Return the two kinds of entropy, which never share a chart.

    A recipe's actor/entropy leaves out skipped rows, so it is not stock verl's.
    """
    sampled = logged("Sampled entropy", runs, "grpo/sampled_entropy")
    return [sampled, logged("verl's entropy", [run for run in runs if run not in sampled.series], "actor/entropy")]


def failed(runs: Sequence[Run]) -> list[Measure]:
    """The running count of failed samples, in training and in validation, if any run has had one."""
    found = []
    for title, names in (("Failed samples", FAILED), ("Failed held-out samples", [FAILED_IN_VALIDATION])):
        counts = {run: count for run in runs if (count := run.running_total(*names))}
        if any(count.y[-1] for count in counts.values()):
            found.append(Measure(title, counts))
    return found


def by_source(runs: Sequence[Run]) -> dict[str, list[Measure]]:
    """The training metrics of each data source, with the parts of its reward last."""
    names = defaultdict(set)
    for match in filter(None, (SOURCE_METRIC.match(name) for run in runs for name in run.series)):
        names[match[1]].add(match[2])
    return {
        source: [
            logged(OF_A_SOURCE.get(name, name), runs, f"grpo/source/{source}/{name}")
            for name in [*OF_A_SOURCE, *sorted(names[source] - OF_A_SOURCE.keys())]
            if name in names[source]
        ]
        for source in sorted(names)
    }


def data_sources(runs: Sequence[Run]) -> list[str]:
    return sorted({source for run in runs for source in [*run.pass_at_k, *(source for source, _ in run.held_out)]})


def held_out(runs: Sequence[Run], source: str) -> list[Measure]:
    """The mean score, and pass@k at the largest k that the runs share."""
    accuracy, mean_reward = (
        Measure(title, {run: run.held_out[source, kind] for run in runs if (source, kind) in run.held_out})
        for title, kind in (("Held-out accuracy", "acc"), ("Held-out reward", "reward"))
    )
    passes = {run: run.pass_at_k[source] for run in runs if source in run.pass_at_k}
    several = [set(by_k) for by_k in passes.values() if max(by_k) > 1]
    k = max(set.intersection(*several), default=1) if several else 1
    pass_at_k = Measure(f"pass@{k}", {run: by_k[k] for run, by_k in passes.items() if k in by_k})
    adds_something = k > 1 or pass_at_k.series.keys() - accuracy.series.keys()
    measures = [accuracy, mean_reward, pass_at_k] if adds_something else [accuracy, mean_reward]
    return [measure for measure in measures if measure.series]


def evaluated(runs: Sequence[Run]) -> dict[str, dict[str, Measure]]:
    """The results of `eval` against the checkpoint's step, by data source and by key."""
    points: dict[tuple[str, str, Run], dict[int, float]] = defaultdict(dict)
    for run in runs:
        for evaluation in run.evaluations:
            step = run.last_step if evaluation.step is None else evaluation.step
            for source, scores in evaluation.sources.items():
                for key, value in scores.values.items():
                    points[source, key, run][step] = value
    found: dict[str, dict[str, Measure]] = defaultdict(dict)
    for (source, key, run), by_step in points.items():
        measure = found[source].setdefault(key, Measure(key, {}))
        measure.series[run] = Series(*np.array(sorted(by_step.items()), dtype=float).T)
    return dict(sorted(found.items()))


def is_graded(source: str, by_key: Mapping[str, Measure]) -> bool:
    """Whether a source's reward has degrees.

    One result is enough to show it, since a model that scores 0 everywhere looks like one that is always wrong.
    """
    runs = by_key[MEAN_REWARD].series if MEAN_REWARD in by_key else ()
    return any(found.sources[source].is_graded for run in runs for found in run.evaluations if source in found.sources)


def main_score(source: str, by_key: Mapping[str, Measure]) -> str | None:
    """Return the key of the one figure that stands for an evaluation on this source."""
    key = MEAN_REWARD if is_graded(source, by_key) else "pass@1"
    return key if key in by_key else None


def pass_at_each_k(by_key: Mapping[str, Measure]) -> dict[int, Measure]:
    ks = [int(match[1]) for key in by_key if (match := re.fullmatch(r"pass@([1-9]\d{0,8})", key))]
    return {k: by_key[f"pass@{k}"] for k in sorted(ks)}
