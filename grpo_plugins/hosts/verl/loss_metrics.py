"""Names for what a loss reports."""

from collections.abc import Mapping

VERL_NAMES = {
    "entropy": "actor/entropy",
    "ppo_kl": "actor/ppo_kl",
    "rollout_probs_diff": "training/rollout_probs_diff_mean",
}


def verl_metric_names(means: Mapping[str, float]) -> dict[str, float]:
    """Give a loss's metrics their names.

    Ours start with `grpo/`, and what verl also logs keeps verl's name, so that dashboards go on working.
    """
    metrics = {VERL_NAMES.get(name, f"grpo/{name}"): value for name, value in means.items()}
    if means.keys() >= {"clip_q1", "clip_q3", "clip_q4"}:
        metrics["actor/pg_clipfrac"] = means["clip_q1"] + means["clip_q3"]
        metrics["actor/pg_clipfrac_lower"] = means["clip_q4"]
    return metrics
