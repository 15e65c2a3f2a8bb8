"""The geometry of a line chart, and each arm's look. The template turns them into SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from grpo_plugins.report.curves import Curve
from grpo_plugins.report.series import Series

# Okabe and Ito's palette for colour-blind readers, with grey for its yellow, which is too faint on white.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9", "#808080")
# Paths relative to the point that they mark.
MARKERS = (
    "m-3.4 0a3.4 3.4 0 1 0 6.8 0a3.4 3.4 0 1 0-6.8 0",
    "m-3-3h6v6h-6z",
    "m0-4.4l4.2 7.4h-8.4z",
    "m0-4.4l4.4 4.4l-4.4 4.4l-4.4-4.4z",
    "m0 4.4l4.2-7.4h-8.4z",
    "m-1.4-4.2h2.8v2.8h2.8v2.8h-2.8v2.8h-2.8v-2.8h-2.8v-2.8h2.8z",
    "m4.4 0l-7.4 4.2v-8.4z",
    "m-4-3.6h8l-8 7.2h8z",
)
DASHES = ("none", "7 3", "2 3", "8 3 2 3")
K_AXIS = "k"
"""The one axis that is logarithmic."""
MARKS_PER_LINE = 4
LEFT, RIGHT, TOP, BOTTOM = 46, 268, 8, 182

Ticks = Sequence[tuple[float, str]]


def look(index: int) -> dict[str, str]:
    """Return an arm's colour, marker and dashes. Colour is never the only difference between two arms."""
    turn, place = divmod(index, len(COLOURS))
    marker = MARKERS[(place + 3 * turn) % len(MARKERS)]
    return {"colour": COLOURS[place], "marker": marker, "dash": DASHES[turn % len(DASHES)]}


@dataclass(frozen=True)
class Trace:
    arm: int
    line: str
    band: str
    tails: str
    marks: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    x_ticks: Ticks
    y_ticks: Ticks
    traces: list[Trace]
    curves: Mapping[int, Curve]

    @property
    def band_opacity(self) -> float:
        """The opacity of a band, which is lower where many overlap."""
        return round(min(0.16, 0.6 / len(self.traces)), 3)

    def points(self) -> Iterator[tuple[Any, ...]]:
        """The arm's index, x, and the mean, lowest and highest of its seeds."""
        for arm, curve in self.curves.items():
            if curve.mean:
                x = np.exp2(curve.mean.x).round() if self.x_title == K_AXIS else curve.mean.x
                low, high = curve.band or (curve.mean, curve.mean)
                yield from ((arm, *point) for point in zip(x, curve.mean.y, low.y, high.y, strict=True))


def round_ticks(low: float, high: float, whole: bool = False) -> Ticks:
    """Round values that span low to high in at most six intervals."""
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-6):
        low, high = (min(low, 0), max(high, 0)) if abs(high) > 1e-15 else (0, 1)
    rough = max((high - low) / 5, 1 if whole else 0)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * (1 - 1e-9))
    values = [step * count for count in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
    return [(value, compact(value, digits=10)) for value in values]


def compact(value: float, digits: int = 3) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{float(f'{value / size:.{digits}g}'):.10g}{suffix}"
    return f"{float(f'{value:.{digits}g}'):.10g}".replace("e-0", "e-")


def draw(title: str, x_title: str, curves: Mapping[int, Curve], x_ticks: Ticks, y_ticks: Ticks, end: float) -> Chart:
    """Lay a chart out.

    `curves` is by the arm's index. The x axis runs from 0 to `end`, and the y axis between its outer ticks.
    """

    def across(x: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(x), (0, end), (LEFT, RIGHT)).round(1)

    def down(y: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(y), (y_ticks[0][0], y_ticks[-1][0]), (BOTTOM, TOP)).round(1)

    def points(series: Series) -> list[tuple[float, float]]:
        return list(zip(across(series.x).tolist(), down(series.y).tolist(), strict=True))

    traces = []
    for place, (index, curve) in enumerate(curves.items()):
        line = points(curve.mean) if curve.mean else []
        band = _path(points(curve.band[0]) + points(curve.band[1])[::-1]) if curve.band else ""
        tails = [points(tail) for tail in curve.tails]
        # Each arm's marks are offset, so that lines which coincide still show.
        every = max(1, len(line) // MARKS_PER_LINE)
        marks = line[every * place // len(curves) :: every] or [tail[-1] for tail in tails]
        traces.append(Trace(index, _path(line), band, "".join(map(_path, tails)), marks))
    x_places = [(float(across(value)), text) for value, text in x_ticks if value <= end]
    return Chart(title, x_title, x_places, [(float(down(value)), text) for value, text in y_ticks], traces, curves)


def _path(points: list[tuple[float, float]]) -> str:
    return "M" + " ".join(f"{x:g} {y:g}" for x, y in points) if points else ""
