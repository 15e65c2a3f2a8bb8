"""How far one arm is from another, and how sure the seeds make that."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from grpo_plugins.report.runs import Run

CONFIDENCE = 0.95
# Two seeds allow an interval, but it is 25 standard errors wide.
MIN_SEEDS = 3


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float] | None
    caveats: list[str]
    """What to know about the difference. It is empty for an interval over all of both arms' seeds, in pairs."""

    @property
    def excludes_zero(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)


def difference(arm: Mapping[Run, float], baseline: Mapping[Run, float]) -> Difference:
    """Student's interval for the differences between runs of the same seed; without enough such pairs, Welch's."""
    ours, theirs = _by_seed(arm), _by_seed(baseline)
    pairs = np.array([ours[seed] - theirs[seed] for seed in ours if seed in theirs])
    if len(pairs) >= MIN_SEEDS:
        partial = len(pairs) < max(len(ours), len(theirs))
        return _with_interval(pairs.mean(), [pairs], [f"{len(pairs)} shared seeds"] if partial else [])
    samples = [np.array(list(values.values())) for values in (ours, theirs)]
    mean = samples[0].mean() - samples[1].mean()
    if min(len(ours), len(theirs)) < MIN_SEEDS:
        return Difference(float(mean), None, ["too few seeds"])
    return _with_interval(mean, samples, ["unpaired"])


def seed_interval(values: Mapping[Run, float]) -> tuple[float, float] | None:
    by_seed = _by_seed(values)
    return mean_interval(np.array(list(by_seed.values()))) if len(by_seed) >= MIN_SEEDS else None


def mean_interval(values: np.ndarray) -> tuple[float, float] | None:
    """Return Student's interval for the mean of independent values, or None if they show no spread."""
    return _with_interval(values.mean(), [values], []).interval if len(values) > 1 else None


def _by_seed(values: Mapping[Run, float]) -> dict[Hashable, float]:
    """Return one value for each seed.

    Reruns of one seed are not independent, so they count once. A run with no known seed stands alone.
    """
    found: dict[Hashable, list[float]] = defaultdict(list)
    for run, value in values.items():
        found[run if run.seed is None else run.seed].append(value)
    return {seed: float(np.mean(reruns)) for seed, reruns in found.items()}


def _with_interval(mean: float, samples: list[np.ndarray], caveats: list[str]) -> Difference:
    sizes = np.array([len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes
    error = np.sqrt(variances.sum())
    if error <= 1e-12 * abs(mean):
        return Difference(float(mean), None, ["no spread"])
    # Welch and Satterthwaite's degrees of freedom, which for one sample are its size less one.
    freedom = 1 / ((variances / variances.sum()) ** 2 / (sizes - 1)).sum()
    reach = t_quantile(freedom) * error
    return Difference(float(mean), (float(mean - reach), float(mean + reach)), caveats)


def t_quantile(freedom: float) -> float:
    """The |t| that Student's distribution stays within with probability CONFIDENCE.

    With t = sqrt(freedom) tan(angle), the density of the angle is proportional to cos(angle)^(freedom - 1).
    """
    edges = np.linspace(0, np.pi / 2, 4001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:])))
