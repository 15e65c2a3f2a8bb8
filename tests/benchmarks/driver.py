"""The driver's own work in the learner's stages, against stock verl's, as the number of rows grows.

    PYTHONPATH=tests python tests/benchmarks/driver.py [ROWS ...]

TransferQueue and Ray are real. The workers are left out, since they are not the driver: the update returns at once,
and bypass mode stands in for the old-log-prob pass on both sides.
"""

import ctypes
import random
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
from support.models import random_model, save_setup
from support.rig import Row, started
from verl.single_controller.base.worker import DispatchInfo

ACTOR = "actor_rollout_ref.actor"
RANKS, UPDATES, SIZE = 512, 4, 32


def make_rows(count):
    rng = random.Random(0)
    rows = []
    for group in range(count // SIZE):
        tied = rng.random() < 7 / 16
        rows += [
            Row(group, [2] * 20, [3] * rng.randint(16, 240), float(tied or draw % 2), draw) for draw in range(SIZE)
        ]
    rng.shuffle(rows)
    return rows


def with_peak_memory(rig, trainer, rows):
    """Each stage's seconds, and how far the driver's memory rose over them, in MiB."""
    process, first_stage, start = psutil.Process(), trainer._balance_batch, []

    def measured(*args, **kwargs):
        ctypes.CDLL(None).malloc_trim(0)  # or the stages would reuse what storing the rows freed
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start.append(process.memory_info().rss)
        return first_stage(*args, **kwargs)

    trainer._balance_batch = measured
    stages = rig.learn(trainer, rows)[1]
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    return stages, (peak - start[0]) / 2**20


def main(counts):
    idle_workers = SimpleNamespace(
        _dispatch_info={"actor": [DispatchInfo(rank, is_mp_src=True) for rank in range(RANKS)]},
        update_actor=lambda batch: {"metrics": {"mfu": [0.0], "grad_norm": [0.0]}},
    )
    with tempfile.TemporaryDirectory() as folder:
        flags = ["+machine=cpu", "+recipe=grpo", *save_setup(Path(folder), random_model()), "data.train_batch_size=8"]
        flags += ["algorithm.rollout_correction.bypass_mode=true", f"{ACTOR}.ppo_max_token_len_per_gpu=16384"]
        flags += [f"transfer_queue.backend.SimpleStorage.total_storage_size={2 * max(counts)}"]
        with started(*flags, f"actor_rollout_ref.rollout.n={SIZE}") as rig:
            for count in counts:
                rows, seconds = make_rows(count), {}
                sizes = [
                    f"data.train_batch_size={count // SIZE}",
                    f"{ACTOR}.ppo_mini_batch_size={count // SIZE // UPDATES}",
                ]
                for side in ("stock", "ours"):
                    trainer = rig.learner(*sizes, "algorithm.adv_estimator=grpo", stock=side == "stock")
                    trainer.actor_rollout_wg = idle_workers
                    if side != "stock":
                        trainer._learner.ranks["actor"] = RANKS
                    stages, memory = with_peak_memory(rig, trainer, rows)
                    del stages["_compute_old_log_prob"]  # the same code on both sides
                    seconds[side] = sum(stages.values())
                    print(f"  {side}: stages {[round(value, 2) for value in stages.values()]}, +{memory:.0f} MiB")
                stock, ours = seconds.values()
                print(
                    f"{count} rows: stock {stock:.2f} s, ours {ours:.2f} s, difference {ours - stock:+.2f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [16384, 163840])
