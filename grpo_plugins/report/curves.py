"""From the seeds of one arm to a mean with a band, at a resolution that a chart can show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from grpo_plugins.report.series import Series

CELLS = 100


@dataclass(frozen=True)
class Curve:
    mean: Series | None
    """The seeds' mean, over the stretch that every seed covers, so that it does not jump where one seed ends."""
    band: tuple[Series, Series] | None
    """The lowest and the highest seed."""
    tails: list[Series]
    """What single seeds cover outside that stretch."""

    def lines(self) -> list[Series]:
        return [*([self.mean] if self.mean else []), *(self.band or ()), *self.tails]


def pool(seeds: Sequence[Series], cell_width: float) -> Curve:
    """Pool seeds into one curve.

    Seeds are joined by straight lines and read at the same x, since their rollout counts differ at a step.
    """
    start, end = max(seed.x[0] for seed in seeds), min(seed.x[-1] for seed in seeds)
    if start > end:
        return Curve(None, None, [_thin(seed, cell_width) for seed in seeds])
    x = np.unique(np.concatenate([seed.x[(seed.x >= start) & (seed.x <= end)] for seed in seeds]))
    aligned = [_thin(Series(x, np.interp(x, *seed)), cell_width) for seed in seeds]
    x, values = aligned[0].x, np.array([seed.y for seed in aligned])
    tails = [_part(seed, seed.x[0], start) for seed in seeds if seed.x[0] < start]
    tails += [_part(seed, end, seed.x[-1]) for seed in seeds if seed.x[-1] > end]
    band = (Series(x, values.min(0)), Series(x, values.max(0))) if len(seeds) > 1 else None
    return Curve(Series(x, values.mean(0)), band, [_thin(tail, cell_width) for tail in tails])


def _part(seed: Series, start: float, end: float) -> Series:
    x = np.concatenate([[start], seed.x[(seed.x > start) & (seed.x < end)], [end]])
    return Series(x, np.interp(x, *seed))


def _thin(series: Series, cell_width: float) -> Series:
    """The mean of the points in each cell. x = 0, the untrained model, has a cell to itself."""
    _, cell, counts = np.unique(np.ceil(series.x / cell_width - 1e-9), return_inverse=True, return_counts=True)
    return Series(np.bincount(cell, series.x) / counts, np.bincount(cell, series.y) / counts)
