"""The metrics that every host logs in the same way."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from grpo_plugins.api.groups import TIE_SPREAD
from grpo_plugins.api.tokens import Tokens
from grpo_plugins.core.pass_rates import reported_ks
from grpo_plugins.theory import pass_at_k

BANDS = 5
OVER_ALL_TOKENS, OVER_RUN_TOKENS = "over_all_tokens/", "over_run_tokens/"


def mean_reports(reports: Iterable[Mapping[str, float]], prefix: str = "grpo/") -> dict[str, float]:
    """Each name's mean over the prompts or rows that reported it."""
    values = defaultdict(list)
    for report in reports:
        for name, value in report.items():
            values[prefix + name].append(value)
    return {name: fmean(numbers) for name, numbers in values.items()}


def token_sums(tokens: Tokens) -> dict[str, Tensor]:
    """What the losses reported on one micro-batch. Add these up over the update, and pass them to `token_means`."""
    return {
        (OVER_ALL_TOKENS if name in tokens.zero_on_dead_rows else OVER_RUN_TOKENS) + name: total
        for name, total in tokens.reports.items()
    }


def token_means(sums: Mapping[str, float], all_tokens: int, run_tokens: int) -> dict[str, float]:
    """Turn an update's sums into means over tokens.

    A skipped row belongs in a mean only if its value is known to be 0. Other means are over the rows that ran.
    """
    return {
        name.removeprefix(prefix): total / count
        for prefix, count in ((OVER_ALL_TOKENS, all_tokens), (OVER_RUN_TOKENS, run_tokens))
        for name, total in sums.items()
        if count and name.startswith(prefix)
    }


def gradient_by_solve_rate(rewards: Tensor, groups: Tensor, scored: Tensor, pull: Tensor) -> dict[str, float]:
    """Shares of `pull`, each row's weight x summed |advantage|, by its group's mean of rewards clipped to [0, 1]."""
    groups, pull = groups[scored], pull[scored]
    if not pull.sum() > 0:
        return {}
    rates = (groups.bincount(rewards[scored].clamp(0, 1)) / groups.bincount())[groups]
    bands = ((rates + TIE_SPREAD) * BANDS).long().clamp(max=BANDS - 1)
    shares = torch.bincount(bands, pull, BANDS) / pull.sum()
    width = 100 // BANDS
    return {f"grpo/gradient_mass/{n * width}-{(n + 1) * width}": share for n, share in enumerate(shares.tolist())}


def pass_at_k_metrics(prompts: Iterable[tuple[str, int, int]]) -> dict[str, float]:
    """Return each source's pass@k, from each prompt's source, tries and successes.

    k is 1, 2, 4, ... up to the fewest tries.
    """
    by_source = defaultdict(list)
    for source, *counts in prompts:
        by_source[source].append(counts)
    metrics = {}
    for source, rows in by_source.items():
        tries, right = np.array(rows).T
        for k in reported_ks(int(tries.min())):
            metrics[f"grpo/val/{source}/pass@{k}"] = float(np.mean(pass_at_k(tries, right, k)))
    return metrics
