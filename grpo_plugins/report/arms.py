"""Pools the seeds of one experiment into an arm, and labels each arm by what sets it apart."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from grpo_plugins.report.runs import Run
from grpo_plugins.report.settings import VERL, Settings, by_content

LABEL_OVERRIDES = 3
LABEL_VALUE_LENGTH = 32


@dataclass(eq=False)
class Arm:
    runs: list[Run]
    label: str
    settings: Settings | None = None

    @property
    def last_step(self) -> int:
        """The last step that every seed reached."""
        return min(run.last_step for run in self.runs)

    @property
    def seeds(self) -> int:
        return len({run.seed or run for run in self.runs})

    def value(self, key: str) -> str:
        return self.settings.values.get(key, "null") if self.settings else "null"


def pool_runs(names: Mapping[Run, str | None]) -> list[Arm]:
    """Pool runs into arms.

    Runs with different settings stay apart, even under one name. Logs, which have none, pool by name alone.
    """
    paths = short_paths(run for run, name in names.items() if not name and not run.settings)
    known = {run: run.settings for run in names if run.settings}
    known = dict(zip(known, by_content(list(known.values())), strict=True))
    pooled: dict[Hashable, Arm] = {}
    for run, name in names.items():
        label = name or paths.get(run, "").removesuffix(".jsonl")
        namesakes = (known[other] for other in known if name and names[other] == name)
        settings = known.get(run) or next(namesakes, None)
        key = label, settings and frozenset(settings.values.items())
        pooled.setdefault(key, Arm([], label, settings)).runs.append(run)
    arms = [part for arm in pooled.values() for part in _split_sweep(arm)]
    differing = differing_keys(arms)
    for arm in arms:
        arm.label = arm.label or _describe(arm, arms, differing)
    _tell_apart(arms, differing)
    return arms


def differing_keys(arms: Iterable[Arm]) -> list[str]:
    known = [arm.settings.values for arm in arms if arm.settings]
    keys = dict.fromkeys(key for values in known for key in values)
    return [key for key in keys if len({values.get(key) for values in known}) > 1]


def short_paths(runs: Iterable[Run]) -> dict[Run, str]:
    """Each run's path, less the folder that all share."""
    paths = {run: Path(os.path.abspath(run.path)) for run in runs}
    root = os.path.commonpath([path.parent for path in paths.values()]) if paths else ""
    return {run: str(path.relative_to(root)) for run, path in paths.items()}


def _split_sweep(arm: Arm) -> list[Arm]:
    """Split an arm that holds several arms of a sweep.

    A sweep can vary what pooling ignores, such as the length. Its arms then show as seeds that repeat.
    """
    seeds = [run.seed for run in arm.runs]
    if len(set(seeds)) == len(seeds) or not all(run.path.name == f"seed-{run.seed}" for run in arm.runs):
        return [arm]
    by_folder = defaultdict(list)
    for run in arm.runs:
        by_folder[run.path.absolute().parent].append(run)
    return [Arm(runs, f"{arm.label} {folder.name}".strip(), arm.settings) for folder, runs in by_folder.items()]


def _describe(arm: Arm, arms: Sequence[Arm], differing: Sequence[str]) -> str:
    """The recipe, then the task, machine and overrides that not all arms share. A change of the method always shows."""
    assert arm.settings
    parts = [arm.settings.recipe or f"{arm.value('grpo.estimator')} + {arm.value('grpo.loss')}"]
    for kind, choice in arm.settings.choices.items():
        if any(other.settings and other.settings.choices.get(kind, choice) != choice for other in arms):
            parts.append(choice)
    keys = [key for key in arm.settings.overridden if key.startswith("grpo.") or key in differing]
    for key in keys[:LABEL_OVERRIDES]:
        value = arm.value(key)
        ending = value if len(value) <= LABEL_VALUE_LENGTH else f"…{value[-LABEL_VALUE_LENGTH:]}"
        parts.append(f"{_short_key(key, differing)}={ending}")
    return ", ".join(parts if len(keys) <= LABEL_OVERRIDES else [*parts, "…"])


def _tell_apart(arms: Sequence[Arm], differing: Sequence[str]) -> None:
    """Adds settings to equal labels until they differ."""
    by_label = defaultdict(list)
    for arm in arms:
        by_label[arm.label].append(arm)
    for same in by_label.values():
        if keys := differing_keys(same):
            # Hydra copies one setting into several keys, so take the key that was typed, or else the likely source.
            typed = {key for arm in same if arm.settings for key in arm.settings.overridden}
            key = min(keys, key=lambda key: (key not in typed, key != VERL, len(key.rpartition(".")[2])))
            for arm in same:
                arm.label += f", {_short_key(key, differing)}={arm.value(key)}"
            _tell_apart(same, differing)
        else:
            for number, arm in enumerate(same[1:], start=2):
                arm.label += f" ({number})"


def _short_key(key: str, others: Sequence[str]) -> str:
    """Shorten a key to its last two parts, unless another key ends in them too."""
    ending = ".".join(key.split(".")[-2:])
    shared = any(other != key and other.endswith(f".{ending}") for other in others)
    return (key if shared else ending).removeprefix("grpo.")
