"""What we add to verl's validation metrics."""

from collections import Counter

from grpo_plugins.api.turns import is_list
from grpo_plugins.core.pass_rates import solved
from grpo_plugins.hosts.common.metrics import pass_at_k_metrics
from grpo_plugins.hosts.common.outcomes import accuracy


def pass_at_k_of(sources: list[str], uids: list[str], columns: dict[str, list], tries: dict) -> dict[str, float]:
    """Return validation's pass@k.

    `tries` is by source and uid, and counts failed samples too. As in verl's mean, those are wrong.
    """
    right: Counter[tuple[str, str]] = Counter()
    accuracies = columns.get("acc") or [None] * len(uids)
    rewards = columns["reward"][: len(uids)]  # verl appends a reward function's own key of that name
    for source, uid, reported, reward in zip(sources, uids, accuracies, rewards, strict=True):
        right[str(source), str(uid)] += solved(accuracy(reported, reward))
    problems = Counter(f"grpo/val/{source}/problems" for source, _ in tries)
    return dict(problems) | pass_at_k_metrics(
        [(source, count, right[source, uid]) for (source, uid), count in tries.items()]
    )


def without_lists(columns: dict[str, list]) -> dict[str, list]:
    """Leave out the columns with a value for each token or turn, which verl would fail to average."""
    return {name: values for name, values in columns.items() if not any(map(is_list, values))}
