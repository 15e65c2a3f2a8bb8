"""The figures on the code reward in docs/rewards.md.

python tests/benchmarks/code_reward.py cost 100 1000 10000
python tests/benchmarks/code_reward.py verdicts HumanEval.jsonl
"""

import ast
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import typer

from grpo_plugins.data.prepare import convert
from grpo_plugins.data.settings import PrepareSettings
from grpo_plugins.rewards import code_reward

app = typer.Typer()
ADD = "```python\ndef add(a, b): return a + b\nif __name__ == '__main__': print(add(*map(int, input().split())))\n```"
SWAPS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Eq: ast.NotEq, ast.Lt: ast.LtE, ast.Gt: ast.GtE}
SECONDS = 2


def cpu_ms(work, count):
    """Of this process and all that it starts, for one call."""
    before = sum(os.times()[:4])
    for number in range(count):
        work(number)
    return (sum(os.times()[:4]) - before) / count * 1000


@app.command()
def cost(counts: list[int], pairs: bool = False):
    """The CPU time for a response with ten tests, beside that of starting Python once."""

    def score(number):
        assertions = [f"assert add({number}, {n}) == {number + n}" for n in range(10)]
        inputs = [{"input": f"{number} {n}", "output": str(number + n)} for n in range(10)]
        assert code_reward(ADD, inputs if pairs else assertions) == 1

    score(0)
    print(f"python -S, importing json: {cpu_ms(lambda _: run_alone('import json'), 50):.1f} ms")
    for count in counts:
        print(f"{count:,} responses: {cpu_ms(score, count):.1f} ms each")


def run_alone(program):
    try:
        return not subprocess.run([sys.executable, "-S", "-c", program], capture_output=True, timeout=60).returncode
    except subprocess.TimeoutExpired:
        return False


def broken(program, entry_point):
    """The program with the first operator of its entry point swapped, or None if it has none."""
    tree = ast.parse(program)
    function = next(node for node in tree.body if getattr(node, "name", None) == entry_point)
    for node in ast.walk(function):
        if isinstance(node, ast.BinOp) and type(node.op) in SWAPS:
            node.op = SWAPS[type(node.op)]()
            return ast.unparse(tree)
        if isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
            node.ops[0] = SWAPS[type(node.ops[0])]()
            return ast.unparse(tree)
    return None


@app.command()
def verdicts(humaneval: Path):
    """Compares with running each program and its test in one process. That is unisolated, so trust the file."""
    problems = [json.loads(line) for line in humaneval.read_text().splitlines()]
    _, batches = convert(str(humaneval), PrepareSettings(task="code", keep_repeats=True))
    references = [row["reward_model"]["ground_truth"] for batch in batches for row in batch.to_pylist()]
    limits = (
        f"import resource as r; r.setrlimit(r.RLIMIT_CPU, ({SECONDS},) * 2); r.setrlimit(r.RLIMIT_AS, (2**30,) * 2)"
    )
    counts = Counter()
    for problem, tests in zip(problems, references, strict=True):
        solution, name = problem["prompt"] + problem["canonical_solution"], problem["entry_point"]
        copies = {"published": solution, "one operator swapped": broken(solution, name), "no body": problem["prompt"]}
        for kind, program in copies.items():
            if program:
                theirs = run_alone(f"{limits}\n{program}\n{problem['test']}\ncheck({name})")
                ours = code_reward(f"```python\n{program}\n```", tests, time_limit=SECONDS) == 1
                counts[kind, "pass" if theirs else "fail", "same" if ours == theirs else problem["task_id"]] += 1
    for key, count in sorted(counts.items()):
        print(count, *key)


if __name__ == "__main__":
    app()
