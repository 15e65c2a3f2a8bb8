import numpy as np
import torch
from torch import Tensor

from grpo_plugins import Candidates, Count, Fraction, declare


@declare(chooses=True, candidates=lambda options: options["factor"])
def mopps(
    candidates: Candidates,
    *,
    factor: Count = 16,
    target: Fraction = 0.5,
    decay: Fraction = 1.0,
    max_wait: Count | None = 128,
) -> Tensor:
    """Prefers the prompts whose solve rate, drawn from Beta(1 + right, 1 + wrong), is nearest to `target`.

    It sees `factor` candidates for each place in the batch. A prompt's earlier groups fade by `decay` per visit. The
    defaults are the authors' for math; for Countdown they have 8 and 0.5. `max_wait` is not theirs, and null turns it
    off: a prompt that has been passed over that often goes first, so an unlucky group cannot shut it out for good.
    MoPPS: Qu et al., arXiv 2507.04632.
    """
    latest = candidates.tries.shape[1]
    fade = decay ** torch.arange(latest)
    # Earlier groups are known only by their sums, so each gets the mean of their fades.
    earlier = (candidates.earlier_tries / candidates.tries[:, -1].clamp(min=1)).clamp(min=1)
    earlier_fade = 1.0 if decay == 1 else decay**latest * (1 - decay**earlier) / ((1 - decay) * earlier)
    tries = (candidates.tries * fade).sum(1) + candidates.earlier_tries * earlier_fade
    right = (candidates.right * fade).sum(1) + candidates.earlier_right * earlier_fade
    rates = np.random.default_rng(candidates.seed).beta(1 + right.numpy(), 1 + (tries - right).numpy())
    overdue = candidates.waited >= (max_wait or torch.inf)
    return (torch.from_numpy(rates) - target).abs().masked_fill(overdue, -1.0).argsort(stable=True)
