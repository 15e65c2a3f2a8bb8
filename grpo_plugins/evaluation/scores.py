"""Turns the generations into pass@k, avg@n and the mean reward for each source, with intervals."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from grpo_plugins.core.pass_rates import reported_ks, solved
from grpo_plugins.errors import DataError
from grpo_plugins.report.evaluations import MEAN_REWARD
from grpo_plugins.report.export import as_csv
from grpo_plugins.report.intervals import mean_interval
from grpo_plugins.theory import pass_at_k

Z_95 = 1.959964


@dataclass
class Problem:
    """Sums over one problem's responses."""

    source: str = ""
    tries: int = 0
    right: int = 0
    failed: int = 0
    truncated: int = 0
    tokens: int = 0
    reward: float = 0.0
    graded: bool = False
    """Whether a response was neither right nor wrong, as under a judge."""


def read_generations(path: Path) -> dict[str, Problem]:
    """Return each problem's sums, by its uid. A sample that failed counts as wrong, as in verl's validation."""
    problems: dict[str, Problem] = defaultdict(Problem)
    with path.open("rb") as file:
        for line in map(orjson.loads, file):
            problem = problems[line["uid"].partition("_")[0]]
            problem.source = line["source"]
            problem.tries += 1
            problem.right += solved(line["acc"] or 0)  # JSON has null for NaN.
            problem.graded |= round(line["acc"] or 0, 6) not in (-1, 0, 1)
            problem.failed += line["failed"]
            problem.truncated += line["truncated"]
            problem.tokens += line["length"]
            problem.reward += line["score"]
    return problems


def score_sources(problems: dict[str, Problem], n: int) -> dict[str, dict[str, Any]]:
    by_source = defaultdict(list)
    for uid, problem in problems.items():
        if problem.tries != n:
            raise DataError(f"Problem {uid} has {problem.tries} responses, and {n} were asked for.")
        by_source[problem.source].append(problem)
    return {source: _scores(members, n) for source, members in by_source.items()}


def _scores(problems: list[Problem], n: int) -> dict[str, Any]:
    right = np.array([problem.right for problem in problems])
    per_problem = {f"pass@{k}": np.asarray(pass_at_k(n, right, k)) for k in reported_ks(n)} | {f"avg@{n}": right / n}
    responses, failed = n * len(problems), sum(problem.failed for problem in problems)
    finished = max(responses - failed, 1)
    scored = [problem for problem in problems if problem.failed < n]
    rewards = np.array([problem.reward / (n - problem.failed) for problem in scored] or [0.0])
    return {
        "problems": len(problems),
        "measure": MEAN_REWARD if any(problem.graded for problem in problems) else "pass@1",
        **{key: float(values.mean()) for key, values in per_problem.items()},
        "intervals": {key: interval(values) for key, values in per_problem.items()} | _reward_interval(rewards),
        "mean_length": sum(problem.tokens for problem in problems) / finished,
        "truncated_share": sum(problem.truncated for problem in problems) / finished,
        MEAN_REWARD: float(rewards.mean()),
        "failed_share": failed / responses,
    }


def interval(values: np.ndarray) -> list[float]:
    """A 95% interval for the mean of values in [0, 1], one for each problem.

    It is the normal interval after adding z^2/2 made-up problems at 0 and as many at 1. For values that are all 0 or 1
    that is the interval of Agresti and Coull (1998). Unlike a bootstrap, it does not shrink to a point when no problem
    of a small benchmark is solved.
    """
    added = Z_95**2 / 2
    count = len(values) + 2 * added
    mean = (values.sum() + added) / count
    variance = (np.square(values).sum() + added) / count - mean**2
    margin = Z_95 * np.sqrt(variance / count)
    return [float(max(mean - margin, 0)), float(min(mean + margin, 1))]


def _reward_interval(rewards: np.ndarray) -> dict[str, list[float]]:
    """Return the interval for the mean reward.

    Rewards outside [0, 1] have no known bounds, so they get Student's interval. One problem gives none.
    """
    if ((rewards >= 0) & (rewards <= 1)).all():
        return {MEAN_REWARD: interval(rewards)}
    found = mean_interval(rewards)
    return {MEAN_REWARD: list(found)} if found else {}


def counts_table(problems: dict[str, Problem]) -> str:
    """A CSV with a row for each problem, which stays small when the generations are gigabytes."""
    rows: list[list[str | float | None]] = [["uid", "source", "correct", "tries"]]
    rows += [[uid, problem.source, problem.right, problem.tries] for uid, problem in problems.items()]
    return as_csv(rows)


def summary(sources: dict[str, dict[str, Any]]) -> str:
    blocks = []
    for source, scores in sources.items():
        lines = [
            f"{source}: {scores['problems']:,} problems, mean length {scores['mean_length']:,.0f} tokens, "
            f"{scores['truncated_share']:.1%} truncated"
        ]
        graded = scores["measure"] == MEAN_REWARD
        for key in dict.fromkeys([*(() if graded else scores["intervals"]), MEAN_REWARD]):
            form = ".3f" if key == MEAN_REWARD else ".1%"
            line = f"  {key.replace('_', ' '):<12}{scores[key]:>7{form}}"
            if bounds := scores["intervals"].get(key):
                line += f"   95% interval {bounds[0]:{form}} to {bounds[1]:{form}}"
            lines.append(line)
        if graded:
            lines.append("  The reward has degrees and reports no `acc` of 0 or 1, so there is no pass@k.")
        if scores["truncated_share"] > 0.05:
            lines.append("  Many responses were cut off before they ended. --max-tokens allows longer ones.")
        if scores["failed_share"]:
            lines.append(
                f"  {scores['failed_share']:.1%} of the samples failed, and count as wrong. verl.log says why."
            )
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)
