"""Times `plan` and `prepare` on generated data, and prints the table of few tries in docs/planning.md.

python tests/benchmarks/plan.py plan --rows 1000000
python tests/benchmarks/plan.py prepare math --rows 1000000
python tests/benchmarks/plan.py few-tries
"""

import json
import os
import random
import subprocess
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import typer

from grpo_plugins.data.settings import Task
from grpo_plugins.planning.advice import advise
from grpo_plugins.planning.settings import PlanSettings
from grpo_plugins.planning.solve_rates import SolveRates

app = typer.Typer()
FORMATS = ["jsonl", "csv", "parquet"]
WORDS = "a baker sells twelve rolls and buys flour for the next morning while her brother counts each coin twice"
CONSTRAINTS = [
    ("punctuation:no_comma", lambda n: ({}, "Use no commas.")),
    ("change_case:english_lowercase", lambda n: ({}, "Write in lower case.")),
    ("keywords:existence", lambda n: ({"keywords": [f"word{n}"]}, f"Include word{n}.")),
    ("length_constraints:number_words", lambda n: ({"relation": "at least", "num_words": n}, f"Write {n} words.")),
    ("detectable_format:number_bullet_lists", lambda n: ({"num_bullets": n % 9 + 1}, f"Give {n % 9 + 1} bullets.")),
]


def text(words):
    return " ".join(random.choices(WORDS.split(), k=words))


def rates():
    while True:
        yield {"id": random.getrandbits(40), "solve_rate": random.betavariate(0.4, 0.5)}


def counts():
    for row in rates():
        tries = random.choice([16, 32, 64])
        yield {"id": row["id"], "correct": round(row["solve_rate"] * tries), "n": tries}


def dump():
    for number, row in enumerate(rates()):
        uid, shared = uuid.uuid4(), {"input": text(20), "output": text(50), "gts": "7", "step": number // 512}
        for draw in range(8):
            yield shared | {"score": float(random.random() < row["solve_rate"]), "uid": f"{uid}_{draw}_0"}


def math():
    while True:
        yield {"problem": f"{text(45)}?", "answer": str(random.randrange(10**6))}


def constraints():
    while True:
        chosen = random.sample(CONSTRAINTS, random.randint(1, 4))
        kwargs, sentences = zip(*(make(random.randint(1, 500)) for _, make in chosen), strict=True)
        yield {
            "prompt": " ".join([f"{text(30)}.", *sentences]),
            "instruction_id_list": [name for name, _ in chosen],
            "kwargs": list(kwargs),
            "constraints": list(sentences),
        }


def write(generate, rows, path):
    import pandas

    random.seed(0)
    records = islice(generate(), rows)
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    elif path.suffix == ".csv":
        table = pandas.DataFrame(records)
        table.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell).to_csv(path, index=False)
    else:
        pandas.DataFrame(records).to_parquet(path)


def measure(generate, rows, suffix, command, *options):
    with TemporaryDirectory() as folder:
        path = Path(folder, f"in.{suffix}")
        # In another process, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write, generate, rows, path).result()
        start = time.perf_counter()
        arguments = [sys.executable, "-m", "grpo_plugins", command, path, *options]
        process = subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command} failed on {generate.__name__}.{suffix}")
        print(
            f"{command} {generate.__name__:<11} {suffix:<7} {rows:>9,} rows {path.stat().st_size / 2**20:5.0f} MiB: "
            f"{time.perf_counter() - start:6.2f} s wall, {usage.ru_utime + usage.ru_stime:6.2f} s CPU, "
            f"{usage.ru_maxrss / 2**20:.2f} GiB",
            flush=True,
        )


@app.command()
def plan(rows: int = 1_000_000):
    for generate, formats in (rates, FORMATS), (counts, FORMATS), (dump, ["jsonl"]):
        for suffix in formats:
            measure(generate, rows, suffix, "plan", "--json")


@app.command()
def prepare(task: Task, rows: int = 1_000_000):
    generate = {Task.math: math, Task.constraints: constraints}[task]
    for suffix in FORMATS:
        measure(generate, rows, suffix, "prepare", "--task", task, "--out", "out.parquet")


@app.command()
def few_tries(prompts: int = 20_000):
    """The smallest G for 90% fidelity from known rates, and from n simulated tries: as advised (and by plug-in)."""
    random = np.random.default_rng(0)
    big_math = np.array(
        json.loads((Path(__file__).parents[1] / "planning/bigmath_histogram.json").read_text())["counts"]
    )
    populations = {
        "Big-Math": random.choice(65, prompts, p=big_math / big_math.sum()) / 64,
        "uniform": random.random(prompts),
        "all 0.05": np.full(prompts, 0.05),
        "70% at 0.02, 30% at 0.6": np.where(random.random(prompts) < 0.7, 0.02, 0.6),
        "half unsolvable, half Beta(4, 4)": np.where(random.random(prompts) < 0.5, 0, random.beta(4, 4, prompts)),
    }

    def size(rates, tries=None):
        return advise(SolveRates("", rates, np.ones(prompts), tries), PlanSettings())["min_group_size"]

    for name, p in populations.items():
        measured = {n: random.binomial(n, p) / n for n in (4, 8, 16, 64)}
        cells = [f"n={n}: {size(rates, np.full(prompts, n))} ({size(rates)})" for n, rates in measured.items()]
        print(name, size(p), *cells, sep=" | ")


if __name__ == "__main__":
    app()
