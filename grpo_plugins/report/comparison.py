"""What a report compares: the runs and evaluations that the arguments name, pooled into arms."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from grpo_plugins.errors import DataError, suggest
from grpo_plugins.inspection import signs
from grpo_plugins.report.alike import separate_evaluations, validation_notes
from grpo_plugins.report.arms import Arm, pool_runs, short_paths
from grpo_plugins.report.evaluations import EVAL_NAME, read_evaluation
from grpo_plugins.report.finding import find_inputs
from grpo_plugins.report.measures import METRICS
from grpo_plugins.report.runs import Run, is_run_folder, load_run


@dataclass(frozen=True)
class Comparison:
    arms: list[Arm]
    baseline: Arm | None
    metrics: list[str]
    """The metrics that the user asked for by name."""
    paths: dict[Run, str]
    notes: list[str]

    @property
    def runs(self) -> list[Run]:
        return [run for arm in self.arms for run in arm.runs]

    def describe(self) -> list[str]:
        counts = [f"{arm.label}: {len(arm.runs)} {'run' if len(arm.runs) == 1 else 'runs'}" for arm in self.arms]
        warnings = [f"{self.paths[run]}: {sign}" for run in self.runs for sign in run.signs]
        return [*counts, *self.notes, *warnings]


def compare(arguments: Sequence[str], baseline: str | None = None, metrics: Sequence[str] = ()) -> Comparison:
    """Read the runs and evaluations, and pool them into arms. Each argument is PATH or NAME=PATH."""
    inputs = find_inputs(arguments)
    wanted = "|".join([METRICS, signs.METRICS, *(f"{re.escape(name)}$" for name in metrics)])
    names = {load_run(path, wanted): name for path, name in inputs.items() if path.name != EVAL_NAME}
    notes = _add_evaluations(names, {path: name for path, name in inputs.items() if path.name == EVAL_NAME}, wanted)
    paths = short_paths(names)
    usable = {run: name for run, name in names.items() if run.series or run.evaluations}
    if not usable:
        raise DataError(f"No reward, score or timing has been logged in {', '.join(str(run.path) for run in names)}.")
    notes += [f"Left out {paths[run]}, which has logged nothing to draw." for run in names if run not in usable]
    for metric in metrics:
        if not any(metric in run.series for run in usable):
            logged = next((load_run(run.path).series for run in usable if run.series), {})
            raise DataError(f"No run has logged a number as {metric}. {suggest(metric, logged)}")
    arms = pool_runs(usable)
    notes += validation_notes(arms) + _step_notes(arms)
    chosen = None if baseline is None else _find_arm(baseline, arms)
    return Comparison(arms, chosen, list(dict.fromkeys(metrics)), paths, notes)


def _add_evaluations(names: dict[Run, str | None], files: Mapping[Path, str | None], metrics: str) -> list[str]:
    """Gives each evaluation to its run, and adds that run to `names` if it is not there. Returns notes."""
    given, notes = list(names), []
    owners: dict[object, Run] = {run.path.resolve(): run for run in given}
    seen: dict[tuple[Run, int | None, str], Path] = {}
    evaluations = {path: read_evaluation(path) for path in files}
    notes += separate_evaluations(list(evaluations.values()))
    for path, name in files.items():
        found = evaluations[path]
        folder = found.run and found.run.resolve()
        if folder and is_run_folder(folder):
            run = owners[folder] = owners.get(folder) or load_run(folder, metrics)
        elif folder and (copy := _only_copy(folder, given)):
            run = copy
            notes.append(f"{path} is of {folder}, which is not there, so it is counted for {run.path}.")
        else:
            run = owners.setdefault((found.model, found.step), Run(path.parent, {}, None))
            name = name or names.get(run) or str(found.run or found.model)
        names[run] = names.get(run) or name
        for source in found.sources:
            if (other := seen.setdefault((run, found.step, source), path)) != path:
                raise DataError(f"{other} and {path} evaluate the same model on {source}. Name only one of them.")
        run.evaluations.append(found)
    return notes


def _step_notes(arms: Sequence[Arm]) -> list[str]:
    """Say which arms have no figure because their seeds were evaluated at different steps."""
    notes = []
    for arm in arms:
        steps: dict[str, dict[Run, set[int | None]]] = defaultdict(lambda: defaultdict(set))
        for run in arm.runs:
            for evaluation in run.evaluations:
                for source in evaluation.sources:
                    steps[source][run].add(evaluation.step)
        if sources := [source for source, by_run in steps.items() if not set.intersection(*by_run.values())]:
            notes.append(
                f"{arm.label} has no result on {', '.join(sources)}: its seeds were evaluated at different steps. "
                "Train them equally long, or evaluate a checkpoint that they all have."
            )
    return notes


def _only_copy(folder: Path, runs: Collection[Run]) -> Run | None:
    """Find the one run that is a copy of this folder, as from a cluster.

    A sweep's run is known by its last two folders, ARM/seed-N.
    """
    alike = [run for run in runs if run.path.resolve().parts[-2:] == folder.parts[-2:]]
    return alike[0] if len(alike) == 1 else None


def _find_arm(text: str, arms: Sequence[Arm]) -> Arm:
    """Find an arm by its label, or by a path that holds runs of no other arm."""
    found = [arm for arm in arms if arm.label == text]
    if not found and os.path.exists(path := os.path.expanduser(text)):
        folder = Path(path).resolve()
        found = [arm for arm in arms if any(run.path.resolve().is_relative_to(folder) for run in arm.runs)]
    if len(found) != 1:
        labels = ", ".join(repr(arm.label) for arm in arms)
        raise DataError(f"--baseline {text!r} is not one arm's label or folder. The labels are {labels}.")
    return found[0]
