"""The tables and plots of docs/effects.md. The targets of make/effects.mk run it."""

import argparse
from pathlib import Path

import torch
from benchmarks.effects import against_verl, bandit, one_logit, plots, probes, results
from benchmarks.effects.studies import SEEDS, STUDIES


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.effects", description=__doc__)
    parser.add_argument("part", choices=["quick", "probes", "training", "verl"])
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES, help="to train; all by default")
    parser.add_argument("--out", type=Path, default=Path("runs/effects"), help="finished runs there are kept")
    parser.add_argument("--seeds", type=int, choices=range(2, len(SEEDS) + 1), default=len(SEEDS))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    if arguments.part == "quick":
        runs = one_logit.identity_runs()
        one_logit.print_identity(runs)
        plots.draw_identity(runs, arguments.out / "effects-identity.png")
        one_logit.print_noise()
        bandit.print_bandit()
    elif arguments.part == "probes":
        probes.print_probes()
    elif arguments.part == "verl":
        against_verl.print_comparison(arguments.out, SEEDS[: arguments.seeds])
    else:
        results.report_training(arguments.out, arguments.studies, SEEDS[: arguments.seeds])


main()
