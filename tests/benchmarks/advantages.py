"""Advantages for 65,536 rows in shuffled groups of 8, beside verl's estimators.

    python tests/benchmarks/advantages.py

For equal work, all get UUID group ids. At width 1 all turn one reward per row into one advantage per row; at width
1,024 our drop-in name takes and returns the same token-level tensors as verl's functions.
"""

import timeit
import uuid

import numpy as np
import torch
from verl.trainer.ppo.core_algos import get_adv_estimator_fn

from grpo_plugins import Method


def milliseconds(function, *args, repeats=5, **kwargs):
    return 1000 * min(timeit.repeat(lambda: function(*args, **kwargs), number=1, repeat=repeats))


def batch(rows, sizes):
    random = np.random.default_rng(0)
    counts = random.choice(sizes, rows // min(sizes))
    ids = np.repeat(np.array([str(uuid.uuid4()) for _ in counts], dtype=object), counts)[:rows]
    return torch.from_numpy(random.integers(2, size=rows)).float(), random.permutation(ids)


def main():
    torch.set_num_threads(1)
    grpo = Method.from_recipe("grpo")
    rewards, ids = batch(65_536, [8])
    for width in (1, 1024):
        scores, mask = torch.zeros(len(ids), width), torch.ones(len(ids), width, dtype=torch.long)
        scores[:, -1] = rewards
        inputs = {"token_level_rewards": scores, "response_mask": mask, "index": ids}
        times = {
            name: milliseconds(get_adv_estimator_fn(name), **inputs) for name in ("zscore", "grpo_vectorized", "grpo")
        }
        if width == 1:
            times = {"Method.advantages": milliseconds(grpo.advantages, rewards, ids, repeats=20)} | times
        ours = next(iter(times.values()))
        print(f"width {width}: " + ", ".join(f"{name} {ms:.1f} ms ({ms / ours:.2f}x)" for name, ms in times.items()))
    for rows, sizes in ((128, [8]), (65_536, range(2, 65)), (1_048_576, [8])):
        ms = milliseconds(grpo.advantages, *batch(rows, sizes))
        print(f"Method.advantages, {rows} rows in groups of {min(sizes)} to {max(sizes)}: {ms:.1f} ms")


if __name__ == "__main__":
    main()
