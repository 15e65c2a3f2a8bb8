"""`toy_math`: add a digit to a two-digit number.

The warm start's teacher is right when there is no carry, and usually drops it when there is one, the more so for a
large digit. So the model begins with prompts that it always, sometimes and hardly ever gets right.
"""

from functools import partial
from random import Random
from typing import Any

from grpo_plugins.toys.task import Problem, ToyTask

WORDINGS = ("What is {a} + {b} ?", "Add {b} to {a} .", "Find the sum of {a} and {b} .", "Increase {a} by {b} .")
HELD_OUT = 100


def score(data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None, **_: Any) -> float:
    return float("".join(solution_str.split()) == ground_truth)


def _teacher(a: int, b: int, random: Random) -> str:
    drops_carry = a % 10 + b > 9 and random.random() < (0.6 if b < 8 else 0.8)
    return " ".join(str(a + b - 10 * drops_carry))


def build() -> ToyTask:
    random = Random(0)
    problems = []
    for a in range(10, 90):
        for b in range(3, 10):
            wordings = [wording.format(a=" ".join(str(a)), b=b) for wording in random.sample(WORDINGS, len(WORDINGS))]
            problems.append(Problem(wordings, str(a + b), partial(_teacher, a, b)))
    random.shuffle(problems)
    return ToyTask(problems[HELD_OUT:], problems[:HELD_OUT], warm_start_steps=900)
