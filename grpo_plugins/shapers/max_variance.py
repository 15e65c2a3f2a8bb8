from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from grpo_plugins import Count, Groups, declare


@declare()
def max_variance(groups: Groups, *, keep: Annotated[Count, Field(ge=2)] = 8) -> Tensor:
    """Keeps the `keep` responses of each group whose rewards have the largest variance, and drops the rest.

    They are always the k lowest and the `keep` - k highest, for some k. The estimator then sees only those. Among
    equal rewards the choice follows a fixed shuffle, so that it favours no wording or temperature.
    PODS: Xu et al., arXiv 2504.13818.
    """
    size = groups.size
    if size <= keep:
        return groups.rewards
    shuffle = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    ascending = shuffle[groups.rewards[:, shuffle].argsort(dim=1, stable=True)]
    # Row k holds the ranks of the k lowest rewards and of the keep - k highest.
    subsets = torch.tensor([[*range(k), *range(size - keep + k, size)] for k in range(keep + 1)])
    variances = groups.rewards.gather(1, ascending)[:, subsets].var(2)
    kept = ascending.gather(1, subsets[variances.argmax(1)])
    groups.drop(torch.ones_like(ascending, dtype=torch.bool).scatter(1, kept, False))
    return groups.rewards
