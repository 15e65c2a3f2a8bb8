"""Which checkpoint has the best validation score. The record lies beside the checkpoints, so a resumed run has it."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from grpo_plugins.core.metrics_log import HELD_OUT
from grpo_plugins.errors import DataError
from grpo_plugins.files import written_whole

FORMAT_VERSION = 1
BEST_FILE = "best.json"


class Best(NamedTuple):
    step: int
    score: float
    measured_by: dict[str, Any]
    """The validation's data, reward and sampling. Scores compare only where these agree."""
    unscheduled: bool
    """Whether the checkpoint was saved only for being the best."""


def validation_score(metrics: Mapping[str, Any]) -> float | None:
    """The mean over the data sources of their accuracy, or of their reward where they report none."""
    scores = [float(value) for name, value in metrics.items() if HELD_OUT.match(name) and value is not None]
    return fmean(scores) if scores and all(map(math.isfinite, scores)) else None


def read_best(root: Path) -> Best | None:
    """Return the record of the best checkpoint, or None if there is none or its weights have been deleted."""
    path = root / BEST_FILE
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        if (version := record["format_version"]) > FORMAT_VERSION:
            raise DataError(f"{path} has format version {version}. Upgrade grpo-plugins to read it.")
        best = Best(*(record[name] for name in Best._fields))
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise DataError(f"{path} is damaged ({error!r}). Delete it, and the run chooses its best anew.") from None
    return best if (root / f"global_step_{best.step}" / "actor").is_dir() else None


def write_best(root: Path, best: Best) -> None:
    with written_whole(root / BEST_FILE) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **best._asdict()}, indent=2).encode())
