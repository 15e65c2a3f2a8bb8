"""One rollout's groups. Every process holds all of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from grpo_plugins.api.draws import Draw, Prompt
from grpo_plugins.api.rows import as_numbers
from grpo_plugins.api.tokens import usable_log_probs
from grpo_plugins.hosts.common.outcomes import Columns, Row, tied_at
from grpo_plugins.hosts.common.rollout_plan import ScoredRows


@dataclass
class Response:
    draw: Draw
    prompt_ids: np.ndarray
    """The prompt that the response is scored on: under an anchor, the original wording."""
    ids: np.ndarray
    log_probs: np.ndarray
    """The sampler's log-prob of each token."""
    truncated: bool
    reward: float
    """The total reward, or NaN if no reward function scored the response."""
    rewards: list[float]
    """The result of each reward function."""
    columns: dict[str, Any]
    """What the reward functions passed to `log_extra`."""
    text: tuple[Any, Any] | None
    """The prompt and the completion, if TRL is to log them."""


@dataclass
class SampledPrompt:
    prompt: Prompt
    row: Row
    """The data set's row."""
    responses: list[Response] = field(default_factory=list)

    def tied_at(self, metric: str) -> float | None:
        scored = [response for response in self.responses if not math.isnan(response.reward)]
        columns = Columns([response.columns for response in scored], [self.row] * len(scored))
        values = columns.outcome(metric, [response.reward for response in scored]) if scored else []
        return tied_at(as_numbers(metric, values).tolist())


class Rollout:
    """The groups as rows, in the order of the data."""

    def __init__(self, groups: Sequence[SampledPrompt], temperature: float, functions: list[str]) -> None:
        """`functions` names the reward functions, whose results become columns too."""
        self.responses = responses = [response for group in groups for response in group.responses]
        reported = [dict(zip(functions, r.rewards, strict=True)) | r.columns for r in responses]
        self.rows = ScoredRows(
            rewards=as_numbers("rewards", [response.reward for response in responses]),
            group_ids=[number for number, group in enumerate(groups) for _ in group.responses],
            lengths=torch.tensor([len(response.ids) for response in responses]),
            truncated=[response.truncated for response in responses],
            columns=Columns(reported, [group.row for group in groups for _ in group.responses]),
            temperatures=[response.draw.temperature or temperature for response in responses],
            wordings=torch.tensor([response.draw.wording for response in responses]),
        )
        self.sequence_lengths = self.rows.lengths + torch.tensor([len(response.prompt_ids) for response in responses])
        sampled = torch.from_numpy(np.concatenate([response.log_probs for response in responses]))
        self.sampled_entropy = -sampled[usable_log_probs(sampled)].mean().item()
