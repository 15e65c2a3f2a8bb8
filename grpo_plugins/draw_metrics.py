"""Metrics that compare a rollout's rows by how they were drawn. Every argument has one entry per scored row."""

import torch
from torch import Tensor

from grpo_plugins.groups import Batch, Groups
from grpo_plugins.rows import blocks_by_size


def temperature_metrics(rewards: Tensor, temperatures: Tensor) -> dict[str, float]:
    return _means("grpo/reward_by_temperature", rewards, temperatures)


def wording_metrics(accuracy: Tensor, rewards: Tensor, groups: Tensor, wordings: Tensor) -> dict[str, float]:
    """Accuracy by wording, and the tied share of the original wording alone, to set against `grpo/tied_share`."""
    metrics = _means("grpo/accuracy_by_wording", accuracy, wordings)
    if blocks := blocks_by_size(groups, (wordings == 0).nonzero().flatten()):
        batch = Batch(rewards, wordings == 0)
        tied = torch.cat([Groups(batch, rewards, rows).tied for rows in blocks])
        metrics["grpo/tied_share_original"] = tied.double().mean().item()
    return metrics


def _means(prefix: str, values: Tensor, keys: Tensor) -> dict[str, float]:
    return {f"{prefix}/{key:g}": values[keys == key].nanmean().item() for key in keys.unique().tolist()}
