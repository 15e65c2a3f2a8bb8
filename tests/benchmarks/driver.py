"""The driver's own work in the learner's stages, against stock verl's, as the number of rows grows.

    PYTHONPATH=tests python tests/benchmarks/driver.py [ROWS ...]

TransferQueue and Ray are real. The workers are left out, since they are not the driver: the update returns at once,
and bypass mode stands in for the old-log-prob pass on both sides.
"""

import random
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from support.models import random_model, save_setup
from support.rig import Row, started

ACTOR = "actor_rollout_ref.actor"
RANKS, UPDATES = 8, 4


def make_rows(count):
    rng = random.Random(0)
    rows = []
    for group in range(count // 8):
        tied = rng.random() < 7 / 16
        rows += [Row(group, [2] * 20, [3] * rng.randint(16, 240), float(tied or draw % 2), draw) for draw in range(8)]
    rng.shuffle(rows)
    return rows


def main(counts):
    idle_workers = SimpleNamespace(
        _dispatch_info={"actor": list(range(RANKS))},
        update_actor=lambda batch: {"metrics": {"mfu": [0.0], "grad_norm": [0.0]}},
    )
    with tempfile.TemporaryDirectory() as folder:
        flags = ["+machine=cpu", "+recipe=grpo", *save_setup(Path(folder), random_model()), "data.train_batch_size=8"]
        flags += ["algorithm.rollout_correction.bypass_mode=true", f"{ACTOR}.ppo_max_token_len_per_gpu=16384"]
        with started(*flags, "actor_rollout_ref.rollout.n=8") as rig:
            for count in counts:
                rows, seconds = make_rows(count), {}
                sizes = [f"data.train_batch_size={count // 8}", f"{ACTOR}.ppo_mini_batch_size={count // 8 // UPDATES}"]
                for side in ("stock", "ours"):
                    trainer = rig.learner(*sizes, "algorithm.adv_estimator=grpo", stock=side == "stock")
                    trainer.actor_rollout_wg, trainer._ranks = idle_workers, {"actor": RANKS}
                    stages = rig.learn(trainer, rows)[1]
                    del stages["_compute_old_log_prob"]  # the same code on both sides
                    seconds[side] = sum(stages.values())
                    print(f"  {side}: stages {[round(value, 2) for value in stages.values()]}")
                stock, ours = seconds.values()
                print(
                    f"{count} rows: stock {stock:.2f} s, ours {ours:.2f} s, difference {ours - stock:+.2f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [4096, 16384, 65536])
