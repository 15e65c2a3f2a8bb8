import torch
from torch import Tensor

from grpo_plugins import TIE_SPREAD, ConfigError, DataError, Groups, NonNegative, Number, declare


@declare(
    implements="gdpo",
    columns=lambda options: tuple(name for name in options["rewards"] if name != "reward"),
    min_group_size=2,
    divides_by_std=True,
)
def decoupled(
    groups: Groups, *, rewards: tuple[str, ...] = (), weights: tuple[Number, ...] | None = None, eps: NonNegative = 1e-6
) -> Tensor:
    """A = the sum over k of w_k (r_k - mean_k) / (std_k + eps).

    Each part of the reward is z-scored within the group, with the sample std, so that none drowns another. `rewards`
    names two or more columns of the reward function. A response with no value for a part is left out of that part's
    statistics, and gets 0 from it. The weights default to 1. What shapers added to the total is one more part, of
    weight 1, unless `rewards` names the total itself, as `reward`. The `gdpo` recipe then whitens the batch.
    GDPO: Liu et al., arXiv 2601.05242.
    """
    if len(rewards) < 2 or len(set(rewards)) < len(rewards):
        raise ConfigError(
            f"grpo.options.decoupled.rewards={list(rewards)} must name two or more parts of the reward, each once, "
            "as in [acc,format]. They are keys of the reward function's result. With one part GDPO is GRPO."
        )
    if weights is not None and len(weights) != len(rewards):
        raise ConfigError(f"decoupled has {len(weights)} weights for the {len(rewards)} rewards {list(rewards)}.")
    advantages = torch.zeros_like(groups.rewards)
    for name, weight in zip(rewards, weights or [1.0] * len(rewards), strict=True):
        values = groups.rewards if name == "reward" else groups.column(name, allow_missing=True)
        if not isinstance(values, Tensor):
            raise DataError(f"The column {name!r} must hold one number per row, but holds {values.flat[0]!r}.")
        advantages += weight * _z_scores(values, eps)
    return advantages if "reward" in rewards else advantages + _z_scores(groups.rewards - groups.raw_rewards, eps)


def _z_scores(values: Tensor, eps: float) -> Tensor:
    """Z-score each row of `values` over its numbers. A NaN gets 0, and so does a tie."""
    known = ~values.isnan()
    centered = torch.where(known, values - values.nanmean(1, keepdim=True), 0.0)
    tied = centered.amax(1, keepdim=True) - centered.amin(1, keepdim=True) < TIE_SPREAD
    std = (centered.square().sum(1, keepdim=True) / (known.sum(1, keepdim=True) - 1)).sqrt()
    return torch.where(tied | ~known, 0.0, centered / (std + eps))
