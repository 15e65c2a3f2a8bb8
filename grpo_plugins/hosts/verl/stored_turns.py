"""The turns of a step's stored rows: their values for the estimator, and their tokens for its advantages."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor

from grpo_plugins.api.turns import is_list
from grpo_plugins.errors import DataError
from grpo_plugins.hosts.verl.stored_rows import StoredRows, row_sums

PREFIX = "turn_"
"""The prefix of a turn's field: `groups.turns("state")` reads `turn_state`.

That is in the reward function's result, or else in the outputs' extra_fields.
"""


def count_turns(mask: Sequence[int]) -> int:
    """Count the runs of the model's own tokens. An output with none still counts as one turn."""
    return max(1, sum(1 for own, _ in groupby(mask) if own))


class StoredTurns(Mapping[str, list[list]]):
    """For each name, one list a row. Nothing is fetched unless a plugin reads turns."""

    def __init__(self, stored: StoredRows, rewards: Tensor) -> None:
        self._stored, self._rewards = stored, rewards

    def __getitem__(self, name: str) -> list[list]:
        stored, lists = self._stored, []
        for _, rows in groupby(range(len(stored.uids)), lambda row: (stored.uids[row], stored.draws[row])):
            lists += self._of_episode(name, list(rows))
        return lists

    def __iter__(self) -> Iterator[str]:
        return iter(["reward"])  # the one name that every episode has

    def __len__(self) -> int:
        return 1

    def per_token(self, per_turn: Tensor) -> Tensor:
        """Each response token's value, row after row. A tool's tokens get that of a turn next to them."""
        rows = torch.arange(len(per_turn)).repeat_interleave(self._stored.response_lengths)
        starts = self._starts.values().long()
        earlier_rows = row_sums(self._starts).cumsum(0) - row_sums(self._starts)
        return per_turn[rows, (starts.cumsum(0) - earlier_rows.long()[rows] - 1).clamp(min=0)].float()

    @cached_property
    def _starts(self) -> Any:
        """True on the first token of each turn. It reads `loss_mask`, in which rejection makes no gaps."""
        mask = self._stored.fetch("loss_mask")["loss_mask"]
        own = mask.values().bool()
        follows_own = own.roll(1).index_fill(0, mask.offsets()[:-1], False)
        return torch.nested.nested_tensor_from_jagged(own & ~follows_own, mask.offsets())

    @cached_property
    def _counts(self) -> list[int]:
        return row_sums(self._starts).long().clamp(min=1).tolist()

    @cached_property
    def _extra_fields(self) -> list[dict[str, Any]]:
        return list(self._stored.fetch("extra_fields")["extra_fields"])

    def _of_episode(self, name: str, rows: list[int]) -> list[list]:
        key, counts = PREFIX + name, [self._counts[row] for row in rows]
        outputs = [self._extra_fields[row] for row in rows]
        if (reported := (outputs[-1].get("reward_extra_info") or {}).get(key)) is not None:
            values = iter(_one_a_turn(reported, sum(counts), f"The reward function's {key}", "an episode"))
        elif any(output.get(key) is not None for output in outputs):
            where = f"The agent loop's extra_fields[{key!r}]"
            return [_one_a_turn(each.get(key), n, where, "an output") for each, n in zip(outputs, counts, strict=True)]
        elif name == "reward":
            values = iter([0.0] * (sum(counts) - 1) + [self._rewards[rows[-1]].item()])
        else:
            raise DataError(
                f"A plugin needs each turn's {name!r}. Return {key}, a list with a value for each turn, from the "
                "reward function, or put it in the extra_fields of the agent loop's outputs."
            )
        return [list(islice(values, count)) for count in counts]


def _one_a_turn(given: Any, turns: int, where: str, holder: str) -> list:
    values = list(given) if is_list(given) else [] if given is None else [given]
    if len(values) != turns:
        raise DataError(
            f"{where} has {len(values)} values for {holder} of {turns} turns. A turn is one run of 1s in "
            "response_mask. verl's tool_rewards leaves turns out; turn_tool_reward has a number for each."
        )
    return values
