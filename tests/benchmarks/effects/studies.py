"""What is trained on `toy_sorting`, and how it is judged. The first arm of a study is its control.

Each arm tries every rate of its study on the tuning seeds, and keeps the one with the best pass@1 on the tuning
problems. The reported seeds and problems are others. A study whose precondition fails is void.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from benchmarks.effects.loop import Arm

TUNING_SEEDS, SEEDS = (100, 101, 102), tuple(range(1, 17))
TUNING_PROBLEMS, REPORTED_PROBLEMS = (1001, 500), (1002, 1000)
"""The generator's seed, and how many."""
RATES = (5e-4, 1e-3, 2e-3, 4e-3)
STEPS = 20
"""GRPO nearly masters the task in 60 steps, and then no method could be told from another."""


@dataclass(frozen=True)
class Precondition:
    text: str
    measure: Callable
    """Of the starting solve rates, `[problems, wordings]`, and one run of the control."""
    least: float


@dataclass(frozen=True)
class Study:
    arms: dict[str, Arm]
    metric: str
    precondition: Precondition
    rates: tuple[float, ...] = RATES


def rarely_solved(start, run):
    return (start[:, 0] < 0.03).mean()


def easier_when_reworded(start, run):
    return ((start[:, 0] < 0.03) & (start[:, 1:].max(1) > 0.2)).mean()


def entropy_fall(start, run):
    return np.mean(run["entropy"][:3]) / np.mean(run["entropy"][-10:])


def all_wrong(start, run):
    return np.mean(run["all_wrong"])


def tied(start, run):
    return np.mean(run["tied"])


def over_epochs(prompts, group, *samplers):
    """`adaptive_grpo` with one update a step and these samplers, on so few problems that each comes back."""
    countdown = {"mopps": {"factor": 8, "decay": 0.5, "max_wait": 64}}  # the authors' settings for a puzzle
    method = {"samplers": [*samplers], "updates_per_rollout": 1, "options": countdown}
    return Arm("adaptive_grpo", prompts, group, STEPS, method, problems=64)


def long_run(loss, dtype):
    return Arm("abc_grpo", 16, 8, 120, {"loss": loss}, dtype)


RARELY_SOLVED = Precondition("share of problems that start under 3%", rarely_solved, 0.2)
ENTROPY_FALLS = Precondition("factor by which PPO's entropy falls", entropy_fall, 10)
LONG_RUN_RATES = (2.5e-4, 5e-4, 1e-3, 2e-3)

STUDIES = {
    "maxrl": Study(
        {"GRPO": Arm("grpo", 8, 16, STEPS), "MaxRL": Arm("grpo", 8, 16, STEPS, {"estimator": "maxrl"})},
        "pass@32",
        RARELY_SOLVED,
    ),
    # MaxRL's extra weight on hard problems grows with the group, and its paper's largest is 128.
    "maxrl_large_groups": Study(
        {"GRPO": Arm("grpo", 16, 128, STEPS // 2), "MaxRL": Arm("grpo", 16, 128, STEPS // 2, {"estimator": "maxrl"})},
        "pass@32",
        RARELY_SOLVED,
    ),
    "wordings": Study(
        {
            "32 of one wording": Arm("ta_grpo", 4, 32, STEPS, {"samplers": []}),
            "TA-GRPO": Arm("ta_grpo", 4, 8, STEPS),
            "TA-GRPO, no anchor": Arm("ta_grpo", 4, 8, STEPS, {"options": {"rephrase": {"anchor": False}}}),
        },
        "pass@32",
        Precondition("share of problems under 3% as asked and over 20% reworded", easier_when_reworded, 0.2),
    ),
    "abc_float32": Study(
        {"PPO": long_run("ppo", torch.float32), "ABC": long_run("abc", torch.float32)},
        "entropy",
        ENTROPY_FALLS,
        LONG_RUN_RATES,
    ),
    "abc_bfloat16": Study(
        {"PPO": long_run("ppo", torch.bfloat16), "ABC": long_run("abc", torch.bfloat16)},
        "entropy",
        ENTROPY_FALLS,
        LONG_RUN_RATES,
    ),
    "mdp": Study(
        {
            "GRPO": Arm("grpo", 8, 4, STEPS),
            "Temperatures only": Arm("grpo", 8, 4, STEPS, {"samplers": ["multi_temperature"]}),
            "Dual anchor only": Arm("grpo", 8, 4, STEPS, {"estimator": "dual_anchor"}),
            "MDP-GRPO": Arm("mdp_grpo", 8, 4, STEPS),
        },
        "pass@1",
        Precondition("share of GRPO's groups that are all wrong", all_wrong, 0.4),
    ),
    "group_size": Study(
        {
            "8 prompts x 16": Arm("grpo", 8, 16, STEPS),
            "8 prompts x 4": Arm("grpo", 8, 4, STEPS),
            "32 prompts x 4": Arm("grpo", 32, 4, STEPS),
        },
        "pass@1",
        RARELY_SOLVED,
    ),
    # The aim is the best fixed G's pass@1 for half its rollouts.
    "half_the_rollouts": Study(
        {
            "G = 4": over_epochs(32, 4),
            "G = 2": over_epochs(64, 2),
            "G = 8": over_epochs(16, 8),
            "Half, G = 4": over_epochs(16, 4),
            "Half, adaptive": over_epochs(16, 4, "adaptive"),
            "Half, retire_solved": over_epochs(16, 4, "retire_solved"),
            "Half, mopps": over_epochs(16, 4, "mopps"),
        },
        "pass@1",
        Precondition("share of the control's groups that tie", tied, 0.5),
    ),
}
