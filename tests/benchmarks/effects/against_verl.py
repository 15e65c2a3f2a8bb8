"""One arm through verl's own trainer, to confirm that the plain loop learns as verl does."""

import json
import subprocess
import sys

import numpy as np
from benchmarks.effects.intervals import cell
from benchmarks.effects.loop import Arm
from benchmarks.effects.runs import trained
from benchmarks.effects.studies import SORTING

ROLLOUT = "actor_rollout_ref.rollout"
ARM, RATE = Arm("grpo", prompts=32, group=4, steps=20), 1e-3
SEEDS = (1, 2, 3, 4, 5)


def print_comparison(out, loop_seeds):
    loop = [trained(out, SORTING, ARM, RATE, seed)["steps"]["reward"] for seed in loop_seeds]
    verl = [verl_rewards(out, seed) for seed in SEEDS]
    print(f"Mean reward: {cell(np.mean(verl, 1), 3)} in verl, and {cell(np.mean(loop, 1), 3)} in the plain loop.")


def verl_rewards(out, seed):
    """The mean reward of each step."""
    log = out / f"verl-{seed}" / "metrics.jsonl"
    if len(_rewards(log)) < ARM.steps:
        settings = [
            "+task=toy_sorting",
            "+machine=cpu",
            f"seed={seed}",
            f"data.train_batch_size={ARM.prompts}",
            f"{ROLLOUT}.n={ARM.group}",
            f"actor_rollout_ref.actor.optim.lr={RATE}",
            f"trainer.total_training_steps={ARM.steps}",
            f"trainer.test_freq={ARM.steps}",
            "trainer.val_before_train=false",
        ]
        command = [sys.executable, "-m", "grpo_plugins", "train", ARM.recipe, "--out", log.parent, *settings]
        subprocess.run(command, check=True)
    return _rewards(log)


def _rewards(log):
    records = map(json.loads, log.read_text().splitlines()) if log.exists() else []
    by_step = {record["step"]: record["data"]["grpo/reward"] for record in records if "grpo/reward" in record["data"]}
    return list(by_step.values())
