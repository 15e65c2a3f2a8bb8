"""What is trained, and how it is judged. The first arm of a study is its control.

Each arm tries its study's rates on the tuning seeds, and further ones while the best is at an edge. It keeps the one
with the best pass@1 on the tuning problems. The reported seeds and problems are others. A study whose precondition
fails is void.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from benchmarks.effects.constraints import Constraints
from benchmarks.effects.loop import Arm, Run
from benchmarks.effects.sorting import Sorting
from benchmarks.effects.task import Task
from benchmarks.effects.walking import Walking

SORTING, CONSTRAINTS, WALKING = Sorting(), Constraints(), Walking()
TUNING_SEEDS, SEEDS = (100, 101, 102), tuple(range(1, 17))
RATES = (5e-4, 1e-3, 2e-3, 4e-3)
STEPS = 20
"""GRPO nearly masters sorting in 60 steps, and then no method could be told from another."""
FEW_STEPS = 10
"""The other tasks it nearly masters in 20."""


@dataclass(frozen=True)
class Precondition:
    text: str
    measure: Callable
    """Of the metrics by step of one run of the control."""
    least: float


@dataclass(frozen=True)
class Study:
    arms: dict[str, Arm]
    metric: str
    precondition: Precondition
    task: Task = SORTING
    rates: tuple[float, ...] = RATES


@cache
def teacher():
    run = Run(SORTING, Arm("grpo", 32, 4, 60), 1e-3, TUNING_SEEDS[0], teacher=None)
    run.train()
    return run.policy


def teachers_pass_rate(steps):
    return SORTING.solve_rates(teacher(), SORTING.held_out).mean().item()


def rarely_solved(steps):
    return (SORTING.starting_rates[:, 0] < 0.03).mean()


def easier_when_reworded(steps):
    start = SORTING.starting_rates
    return ((start[:, 0] < 0.03) & (start[:, 1:].max(1) > 0.2)).mean()


def mean_of(metric):
    return lambda steps: np.mean(steps[metric])


def over_epochs(prompts, group, *samplers):
    """`adaptive_grpo` with one update a step and these samplers, on so few problems that each comes back."""
    countdown = {"mopps": {"factor": 8, "decay": 0.5, "max_wait": 64}}  # the authors' settings for a puzzle
    method = {"samplers": [*samplers], "updates_per_rollout": 1, "options": countdown}
    return Arm("adaptive_grpo", prompts, group, STEPS, method, problems=64)


def mdp_by_parts(group):
    """32 responses an update, as in the paper. Each part is added to GRPO alone."""

    def arm(recipe, **changes):
        return Arm(recipe, 32 // group, group, FEW_STEPS, changes)

    arms = {
        "GRPO": arm("grpo"),
        "Temperatures": arm("grpo", samplers=["multi_temperature"]),
        "Goal anchor": arm("grpo", estimator="dual_anchor", options={"dual_anchor": {"prospect": False}}),
        "Prospect shaping": arm("grpo", estimator="dual_anchor", options={"dual_anchor": {"alpha": 0}}),
        "KL by sign": arm("grpo", kl="kl_by_sign"),
        "MDP-GRPO": arm("mdp_grpo"),
    }
    graded = Precondition("share of the first responses with partial credit", lambda steps: steps["partial"][0], 0.3)
    return Study(arms, "pass@1", graded, CONSTRAINTS)


def clipping(task, steps, metric, least_clipped):
    """Each recipe as it is, but with 16 updates a rollout. The control is `abc_grpo` with PPO's clip."""

    def arm(recipe, **changes):
        return Arm(recipe, 16, 8, steps, {"updates_per_rollout": 16, **changes})

    arms = {"PPO": arm("abc_grpo", loss="ppo"), "ABC": arm("abc_grpo")}
    arms |= {recipe.upper(): arm(recipe) for recipe in ("gspo", "cispo", "sapo", "dppo")}
    clips = Precondition("share of the tokens that PPO clips", mean_of("clipped"), least_clipped)
    return Study(arms, metric, clips, task, (2.5e-4, 5e-4, 1e-3))


RARELY_SOLVED = Precondition("share of problems that start under 3%", rarely_solved, 0.2)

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
        Precondition("share of the control's groups that tie", mean_of("tied"), 0.5),
    ),
    "mdp_4": mdp_by_parts(4),
    "mdp_8": mdp_by_parts(8),
    "clipping_constraints": clipping(CONSTRAINTS, 5, "entropy", 0.03),
    # PPO clips fewer tokens on sorting, but pass@32 is far from its ceiling there.
    "clipping_sorting": clipping(SORTING, 10, "pass@32", 0.005),
    "distillation": Study(
        {
            "GRPO, 8 x 4": Arm("grpo", 8, 4, STEPS),
            "opd, 32 x 1": Arm("opd", 32, 1, STEPS),
            "opd, 8 x 4": Arm("opd", 8, 4, STEPS),
            "grpo_opd, 8 x 4": Arm("grpo_opd", 8, 4, STEPS),
        },
        "pass@1",
        Precondition("teacher's pass@1", teachers_pass_rate, 0.8),
    ),
    # `turn_return` is `dr_grpo` with credit for each turn, so that arm tells the turns' effect from the rest.
    "turns": Study(
        {recipe: Arm(recipe, 4, 8, FEW_STEPS) for recipe in ("grpo", "gigpo", "turn_return", "dr_grpo")},
        "pass@1",
        Precondition("mean number of turns", mean_of("turns"), 3),
        WALKING,
    ),
}
