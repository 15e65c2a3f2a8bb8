"""Times `eval` from the generations on disk to the results, beside verl's validation metrics.

python tests/benchmarks/evaluation.py --problems 1000 --n 256
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import orjson
import typer
from verl.trainer.ppo.metric_utils import process_validation_metrics

from grpo_plugins.evaluation.scores import read_generations, score_sources


def main(problems: int = 1000, n: int = 256, characters: int = 2000, problems_for_verl: int = 20):
    random = np.random.default_rng(0)
    right = (random.random((problems, n)) < random.beta(0.4, 0.5, (problems, 1))).astype(float).tolist()
    shared = {"source": "set", "output": "x" * characters, "length": 500, "truncated": False, "failed": False}
    with TemporaryDirectory() as folder:
        path = Path(folder, "generations.jsonl")
        with path.open("wb") as file:
            for problem, scores in enumerate(right):
                for draw, score in enumerate(scores):
                    file.write(orjson.dumps({"uid": f"p{problem}_{draw}_0", "score": score, "acc": score, **shared}))
                    file.write(b"\n")
        start = time.process_time()
        score_sources(read_generations(path), n)
        ours = time.process_time() - start
        print(f"eval: {ours:.2f} s of CPU for {problems} x {n}, in {path.stat().st_size / 2**20:.0f} MiB")

    # verl treats each problem on its own, so its time for a few is scaled up.
    uids = [f"p{problem}" for problem in range(problems_for_verl) for _ in range(n)]
    scores = [score for scores in right[:problems_for_verl] for score in scores]
    start = time.process_time()
    process_validation_metrics(["set"] * len(uids), uids, {"reward": scores, "acc": scores})
    theirs = (time.process_time() - start) * problems / problems_for_verl
    print(f"verl's validation metrics: {theirs:.0f} s of CPU, or {theirs / ours:.0f} times as long")


if __name__ == "__main__":
    typer.run(main)
