"""The progress line and the closing summary, read from a run's metrics file."""

import math
import shlex
import shutil
import sys
from collections import Counter
from datetime import timedelta
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet
from omegaconf import DictConfig

from grpo_plugins.core.exports import exported_model
from grpo_plugins.core.metrics_log import HELD_OUT, readable_records
from grpo_plugins.hosts.verl.run.best import read_best, validation_score
from grpo_plugins.hosts.verl.run.state import latest_checkpoint
from grpo_plugins.inspection.samples import stored_steps
from grpo_plugins.inspection.signs import Watch, watched
from grpo_plugins.report.runs import FAILED, FAILED_IN_SOURCE, FAILED_IN_VALIDATION

COLUMNS = {"reward": "grpo/reward", "tied": "grpo/tied_share", "entropy": "grpo/sampled_entropy"}


class Progress:
    """One line that is redrawn on a terminal, and one line per step elsewhere."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: list[tuple[int, dict[str, Any]]] = []
        self._inode, self._size = self._stat()
        self._seen = sum(1 for _ in readable_records(path))
        self._watch = watched(readable_records(path))
        self._redraw = sys.stdout.isatty()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: Any) -> None:
        self.refresh()
        print()

    @property
    def has_trained(self) -> bool:
        return any("grpo/last_step" in data for _, data in self._records)

    def refresh(self) -> None:
        inode, size = self._stat()
        if (inode, size) == (self._inode, self._size):
            return
        if inode != self._inode:  # a resumed run replaced the file, keeping some earlier steps
            self._seen, self._watch = 0, Watch()
        self._inode, self._size = inode, size
        for step, data in islice(readable_records(self._path), self._seen, None):
            self._seen += 1
            self._records.append((step, data))
            for sign in self._watch.see(step, data):
                self._print(str(sign), keep=True)
            if "grpo/last_step" in data:
                self._print(self._step_line(step, data), keep=False)
            if scores := _held_out(data):
                text = ", ".join(f"{name} {value:.3f}" for name, value in scores.items())
                if failed := data.get(FAILED_IN_VALIDATION):
                    text += f"; {int(failed)} samples FAILED, and count as wrong"
                self._print(f"step {step}: held-out {text}", keep=True)

    def _stat(self) -> tuple[int | None, int]:
        return (self._path.stat().st_ino, self._path.stat().st_size) if self._path.exists() else (None, 0)

    def _print(self, line: str, keep: bool) -> None:
        if self._redraw:
            if not keep:  # a line that wraps cannot be redrawn
                line = line[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{line}", end="\n" if keep else "", flush=True)
        else:
            print(line, flush=True)

    def _step_line(self, step: int, data: dict[str, Any]) -> str:
        last = int(data["grpo/last_step"])
        recent = [earlier for _, earlier in self._records[-20:] if "timing_s/step" in earlier]
        seconds = fmean(earlier["timing_s/step"] + earlier.get("timing_s/testing", 0) for earlier in recent)
        values = [
            f"{name} {'-' if data.get(key) is None else format(data[key], '.3f')}" for name, key in COLUMNS.items()
        ]
        if (reverse_kl := data.get("grpo/reverse_kl")) is not None:
            values.append(f"reverse KL {reverse_kl:.3f}")
        if failed := _failed(data):
            values.append(f"FAILED {failed} of {int(data['grpo/rollouts'])} samples")
        if holding := dict.fromkeys(sign.name for sign in self._watch.signs if sign.holds):
            values.append(f"WARNING: {'; '.join(holding)}")
        left = timedelta(seconds=round(seconds * (last - step)))
        return "  ".join([f"step {step}/{last}", *values, f"{left} left"])

    def summary(self, config: DictConfig, seconds: float) -> str:
        steps = {step: data for step, data in self._records if "grpo/last_step" in data}
        elapsed = timedelta(seconds=round(seconds))
        lines = [f"Finished step {max(steps)} in {elapsed}." if steps else "No steps were left to train."]
        tested = {step: _held_out(data) for step, data in self._records if _held_out(data)}
        ends = sorted({min(tested), max(tested)}) if tested else []
        for name in tested[ends[-1]] if tested else ():
            scores = " -> ".join(f"{tested[step].get(name, math.nan):.3f}" for step in ends)
            lines.append(f"  held-out {name}: {scores} (step {' to '.join(map(str, ends))})")
        if config.hydra.runtime.choices.get("task") == "toy_math" and isinstance(config.data.val_files, str):
            answers = pyarrow.parquet.read_table(config.data.val_files)["reward_model"].to_pylist()
            best = Counter(answer["ground_truth"] for answer in answers).most_common(1)[0][1]
            lines.append(f"  best constant answer: {best / len(answers):.3f}")
        if steps:
            saved = fmean(data["grpo/tokens_saved_share"] for data in steps.values())
            lines.append(f"  learner tokens skipped: {saved:.0%}")
        records = list(readable_records(self._path))
        lines += _failure_lines([data for _, data in records], self._path.with_name("verl.log"))
        lines += [f"  {sign}" for sign in self._watch.signs]
        lines.append(f"  metrics: {self._path}")
        if stored_steps(self._path.parent):
            lines.append(f"  samples: grpo-plugins show {shlex.quote(str(self._path.parent))}")
        if latest := latest_checkpoint(config):
            model = exported_model(latest)
            lines.append(f"  model: {model}" if model else f"  checkpoint: {latest / 'actor'}")
            lines += _best_lines(latest, records)
        return "\n".join(lines)


def _best_lines(latest: Path, records: list[tuple[int, dict[str, Any]]]) -> list[str]:
    if not (best := read_best(latest.parent)):
        return []
    folder = latest.with_name(f"global_step_{best.step}")
    where = "the last" if folder == latest else exported_model(folder) or folder
    lines = [f"  best checkpoint (step {best.step}, held-out {best.score:.3f}): {where}"]
    start = next((validation_score(data) for step, data in records if step == 0), None)
    if start is not None and start > best.score:
        lines.append(f"  the model that the run began with scored higher: {start:.3f}")
    return lines


def _failed(data: dict[str, Any]) -> int:
    return round(sum(data.get(name) or 0 for name in FAILED))


def _failure_lines(records: list[dict[str, Any]], log: Path) -> list[str]:
    """The summary's lines on failed samples. They cover the whole run, with the steps before a resume."""
    lines = []
    if failed := sum(map(_failed, records)):
        drawn = int(sum(data.get("grpo/rollouts", 0) for data in records))
        by_source: Counter[str] = Counter()
        for data in records:
            by_source += {m[1]: int(n) for key, n in data.items() if (m := FAILED_IN_SOURCE.match(key))}
        most = ", ".join(f"{count:,} in {source}" for source, count in by_source.most_common(3))
        where = f" ({most})" if most else ""
        lines.append(f"  FAILED: {failed:,} of {drawn:,} samples{where}, which were not trained on")
    if failed := int(sum(data.get(FAILED_IN_VALIDATION, 0) for data in records)):
        lines.append(f"  FAILED: {failed:,} held-out samples, which count as wrong")
    return [*lines, f"  the causes: {log}"] if lines else []


def _held_out(data: dict[str, Any]) -> dict[str, float]:
    """Return a step's held-out scores by their labels.

    verl's keys are val-core/<data source>/<acc or reward>/mean@<samples>.
    """
    scores = {}
    for key, value in data.items():
        if (match := HELD_OUT.match(key)) and value is not None:
            source, measure = match.groups()
            scores[f"{'accuracy' if measure == 'acc' else measure} ({source})"] = value
    return scores
