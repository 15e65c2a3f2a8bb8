"""The plots of docs/effects.md. A line is a mean over seeds, and its band a 95% interval."""

import numpy as np
from benchmarks.effects.intervals import interval
from matplotlib.figure import Figure
from PIL import Image

COLOURS = ("#555555", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
STYLES = ("-", "--", "-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)))
PANELS = {
    "mdp_4": ("MDP-GRPO, G = 4", "reward"),
    "clipping_sorting": ("16 updates a rollout, on sorting", "entropy"),
    "distillation": ("Distillation", "reward"),
    "turns": ("An agent's turns", "reward"),
}
"""For each study that is drawn: the title, and the metric."""


def draw_identity(runs, path):
    figure = Figure(figsize=(5.6, 2.8), layout="constrained")
    axes = figure.subplots()
    _lines(axes, {name: [run["hardest"] for run in arm] for name, arm in runs.items()})
    _finish(axes, "", "Step", "Solve rate of the hardest quarter")
    _save(figure, path)


def draw_training(runs, path):
    """`runs` holds each study's runs by arm."""
    figure = Figure(figsize=(8.4, 5.8), layout="constrained")
    for axes, (study, (title, metric)) in zip(figure.subplots(2, 2).flat, PANELS.items(), strict=True):
        _lines(axes, {name: [run["steps"][metric] for run in arm] for name, arm in runs[study].items()})
        _finish(axes, title, "Step", f"Mean {metric} in training")
    _save(figure, path)


def _lines(axes, curves):
    for (name, by_seed), colour, style in zip(curves.items(), COLOURS, STYLES, strict=False):
        mean, half = interval(by_seed)
        places = np.arange(1, len(mean) + 1)
        axes.plot(places, mean, linestyle=style, color=colour, label=name)
        axes.fill_between(places, mean - half, mean + half, color=colour, alpha=0.15, linewidth=0)


def _finish(axes, title, x, y):
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)


def _save(figure, path):
    figure.savefig(path, dpi=100)
    Image.open(path).convert("RGB").quantize(64).save(path, optimize=True)
