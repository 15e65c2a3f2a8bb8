"""Trains studies, prints their tables and draws the plot."""

import numpy as np
from benchmarks.effects import plots
from benchmarks.effects.intervals import cell, print_table
from benchmarks.effects.policy import Policy
from benchmarks.effects.runs import train_study
from benchmarks.effects.studies import STUDIES


def report_training(out, names, seeds):
    runs = {}
    for name in names:
        rates, runs[name] = train_study(out, STUDIES[name], seeds)
        print_study(name, STUDIES[name], rates, runs[name])
    if plots.PANELS.keys() <= runs.keys():
        plots.draw_training(runs, out / "effects-training.png")


def print_study(name, study, rates, runs):
    """Each measure's mean for the control, and for the other arms its change, paired by seed."""
    control, condition = next(iter(runs.values())), study.precondition
    start = study.task.results(Policy(study.task.folder), study.task.held_out)
    found = np.mean([condition.measure(run["steps"]) for run in control])
    verdict = "holds" if found >= condition.least else "FAILS, so the study is void"
    print(f"{name}, on {study.task.name}, judged by {study.metric} over {len(control)} seeds.")
    print(f"The precondition {verdict}: the {condition.text} is {found:.3f}, and must reach {condition.least}.\n")
    rows = [["At the start", "", "", "", "", *(f"{100 * value:.1f}" for value in start.values())]]
    for arm, results in runs.items():
        row = [arm, f"{rates[arm]:g}", f"{np.mean([sum(run['steps']['rollouts']) for run in results]):,.0f}"]
        row += [f"{100 * np.mean([run['steps'][share] for run in results]):.3g}" for share in ("tied", "clipped")]
        for measure in start:
            values, baseline = (np.array([100 * run[measure] for run in side]) for side in (results, control))
            row.append(cell(values) if results is control else cell(values - baseline, sign="+"))
        rows.append(row)
    print_table(["Arm", "Rate", "Rollouts", "Tied, %", "Clipped, %", *(f"{measure} x 100" for measure in start)], rows)
