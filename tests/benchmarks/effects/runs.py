"""Trains a study's arms. Each finished run is a file, so a second call goes on where the first stopped."""

import hashlib
import json
import time
from functools import partial

from benchmarks.effects.loop import Run
from benchmarks.effects.studies import SEEDS, TUNING_SEEDS, teacher


def run_file(out, task, arm, rate, seed):
    """Named after what is run, so that studies share equal arms and a changed arm or task meets no old result."""
    digest = hashlib.sha256(f"{arm} {arm.block} {task.folder.parent.name}".encode()).hexdigest()[:10]
    return out / f"{arm.recipe}-{digest}-{rate:g}-{seed}.json"


def trained(out, task, arm, rate, seed):
    """The results at the end, and under `steps` each step's metrics."""
    path = run_file(out, task, arm, rate, seed)
    if not path.exists():
        started = time.process_time()
        run = Run(task, arm, rate, seed, teacher)
        result = {"steps": run.train()}
        result |= task.results(run.policy, task.tuning if seed in TUNING_SEEDS else task.held_out)
        out.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(json.dumps(result))
        path.with_suffix(".part").replace(path)
        print(f"{path.stem}: pass@1 {result['pass@1']:.3f}, {time.process_time() - started:.1f} s", flush=True)
    return json.loads(path.read_text())


def best_rate(score, rates):
    """While the best rate is at an edge, the grid grows there by a factor of 2. A tie goes to the earlier try."""
    scores = {rate: score(rate) for rate in rates}
    while (best := max(scores, key=scores.get)) in (min(scores), max(scores)):
        beyond = best / 2 if best == min(scores) else best * 2
        scores[beyond] = score(beyond)
    return best


def tuned_rates(out, study):
    def score(arm, rate):
        return sum(trained(out, study.task, arm, rate, seed)["pass@1"] for seed in TUNING_SEEDS)

    return {name: best_rate(partial(score, arm), study.rates) for name, arm in study.arms.items()}


def train_study(out, study, seeds=SEEDS):
    """Each arm's chosen rate, and its runs in the order of the seeds."""
    rates = tuned_rates(out, study)
    arms = study.arms.items()
    return rates, {name: [trained(out, study.task, arm, rates[name], seed) for seed in seeds] for name, arm in arms}
