"""One run: its metrics, its rollout count and its settings."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from grpo_plugins.core.metrics_log import HELD_OUT
from grpo_plugins.inspection.signs import Sign, is_watched, watched
from grpo_plugins.report.evaluations import Evaluation
from grpo_plugins.report.series import Series, read_series
from grpo_plugins.report.settings import Settings, read_settings

LOG_NAME = "metrics.jsonl"
PASS_AT_K = re.compile(r"grpo/val/(.*)/pass@([1-9]\d*)$", re.DOTALL)
FAILED, FAILED_IN_VALIDATION = ("grpo/failed_rows", "grpo/unscored_rows"), "grpo/val/failed_rows"
FAILED_IN_SOURCE = re.compile(r"grpo/source/(.+)/failed_rows$", re.DOTALL)
# What stock verl, and its DAPO recipe, log when they drop groups. They do not log the size of a group.
DISCARDS = re.compile(r"training/\w+/(evicted|discarded_surplus)_samples$|train/num_gen_batches$")
TOKEN_COUNTS = ("perf/total_num_tokens", "prompt_length/mean", "response_length/mean")


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    """The run folder, or a log that has none."""
    series: dict[str, Series]
    settings: Settings | None
    evaluations: list[Evaluation] = field(default_factory=list)

    @property
    def seed(self) -> str | None:
        """The run's `seed`, if it set one."""
        return self.settings.seed if self.settings else None

    @cached_property
    def last_step(self) -> int:
        return int(max((series.x[-1] for series in self.series.values()), default=0))

    @cached_property
    def rollouts(self) -> Series | None:
        """Rollouts drawn by each step, discarded ones included; None if the log does not determine them."""
        totals = self.series.get("grpo/rollouts_total")
        if not totals:
            counts = self.series.get("grpo/rollouts") or self._stock_batch_sizes()
            if not counts or counts.x.tolist() != list(range(1, len(counts.x) + 1)):
                return None
            totals = Series(counts.x, counts.y.cumsum())
        return Series(np.append(0.0, totals.x), np.append(0.0, totals.y))

    def _stock_batch_sizes(self) -> Series | None:
        """Return stock verl's rows in each step, as its tokens over its mean length.

        Failed or padding rows show as a size that changes or is not whole.
        """
        found = [self.series[name] for name in TOKEN_COUNTS if name in self.series]
        if len(found) < 3 or len({len(series.x) for series in found}) > 1 or any(map(DISCARDS.match, self.series)):
            return None
        tokens, prompts, responses = found
        rows = tokens.y / np.maximum(prompts.y + responses.y, 1)
        steady = np.allclose(rows, rows[0].round(), rtol=2e-6, atol=0)  # the means are float32
        return Series(tokens.x, rows.round()) if steady else None

    @cached_property
    def held_out(self) -> dict[tuple[str, str], Series]:
        """verl's mean validation score, by data source and by "acc" or, for a reward with no `acc`, "reward"."""
        points: dict[tuple[str, str], dict[float, float]] = {}
        for name, series in self.series.items():
            if match := HELD_OUT.match(name):  # the name changes if a resumed run validates with another n
                points.setdefault((match[1], match[2]), {}).update(zip(*series, strict=True))
        return {key: Series(*np.array(sorted(by_step.items())).T) for key, by_step in points.items()}

    @cached_property
    def pass_at_k(self) -> dict[str, dict[int, Series]]:
        """Validation's pass@k, by data source and k."""
        found: dict[str, dict[int, Series]] = {}
        for name, series in self.series.items():
            if match := PASS_AT_K.match(name):
                found.setdefault(match[1], {})[int(match[2])] = series
        return found

    @cached_property
    def signs(self) -> list[Sign]:
        """The signs that the run was going wrong, as `train` printed them."""
        records: dict[int, dict[str, float]] = defaultdict(dict)
        for name, series in self.series.items():
            for step, value in zip(series.x.tolist(), series.y.tolist(), strict=True) if is_watched(name) else ():
                records[int(step)][name] = value
        return watched(sorted(records.items())).signs

    def running_total(self, *names: str) -> Series | None:
        """The sum of metrics that count, up to each step."""
        if not (found := [self.series[name] for name in names if name in self.series]):
            return None
        x, step = np.unique(np.concatenate([series.x for series in found]), return_inverse=True)
        return Series(x, np.bincount(step, np.concatenate([series.y for series in found])).cumsum())

    def against_rollouts(self, series: Series) -> Series | None:
        """The same values, with the rollouts drawn so far in place of each step."""
        if not self.rollouts:
            return None
        known = series.select(np.isin(series.x, self.rollouts.x))
        return Series(np.interp(known.x, *self.rollouts), known.y) if len(known.x) else None


def is_run_folder(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (LOG_NAME, "run.json"))


def load_run(path: str | Path, metrics: str = "") -> Run:
    """Read a run folder or a verl file log.

    To save time and memory, `metrics` is a regular expression for the start of the names to keep. Those that give the
    rollout count are always kept.
    """
    path = Path(path).expanduser()
    log = path / LOG_NAME if path.is_dir() else path
    starting = is_run_folder(log.parent) and log.name == LOG_NAME and not log.exists()
    kept = "|".join([metrics, "grpo/rollouts", DISCARDS.pattern, *TOKEN_COUNTS])
    series = {} if starting else read_series(log, kept)
    if log.name != LOG_NAME:
        return Run(log, series, None)
    return Run(log.parent, series, read_settings(log.parent))
