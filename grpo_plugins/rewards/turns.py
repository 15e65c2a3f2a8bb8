"""The model's own part of a response in which a tool or an environment also wrote."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from grpo_plugins.rewards.reasoning import answer_from_tokens, opens_reasoning

TRANSCRIPT_KEY = "transcript"
"""The key of `extra_info` under which a host gives a reward the whole response, with what the tools wrote."""


class OwnPart(NamedTuple):
    ids: list[int]
    """The model's turns, with a line break between them."""
    answer: str | None
    """The text after the reasoning, as `answer_from_tokens` gives it."""


def own_part(tokenizer: Any, prompt_ids: Sequence[int], response_ids: Sequence[int], mask: Sequence[int]) -> OwnPart:
    """Return the model's own part of a response. `mask` is 1 on the tokens that the model sampled."""
    ids: list[int] = []
    opener, opened_at, between = prompt_ids, 0, list[int]()
    for own, run in groupby(zip(response_ids, mask, strict=True), key=lambda pair: pair[1]):
        tokens = [token for token, _ in run]
        if not own:
            between = tokens
            continue
        if ids:
            ids += tokenizer.encode("\n", add_special_tokens=False)
        # A chat template that opens the reasoning in the prompt opens it again after each tool's result.
        if between and opens_reasoning(tokenizer.decode(between, skip_special_tokens=False)):
            opener, opened_at = between, len(ids)
        ids += tokens
    return OwnPart(ids, answer_from_tokens(tokenizer, opener, ids[opened_at:]))
