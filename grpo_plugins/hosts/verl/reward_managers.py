"""Shows a reward function the model's own tokens, and where their reasoning ends. verl's decoded text shows neither.

A run with a recipe calls `add_answer` itself. A run without one names this module as
`reward.reward_manager.module.path`, and verl then takes the manager of its configured name from here.
"""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from verl.experimental.reward_loop.reward_manager import DAPORewardManager, NaiveRewardManager

from grpo_plugins.hosts.verl.reward_plugins import add_row
from grpo_plugins.rewards.reasoning import ANSWER_KEY
from grpo_plugins.rewards.turns import TRANSCRIPT_KEY, own_part


def add_answer(data: Any, tokenizer: Any) -> None:
    """Takes what tools wrote out of the response, and puts the answer and the whole transcript into `extra_info`.

    The rows are the outputs of one agent loop, of which the last is scored.
    """
    prompts, responses = _unpadded(data)
    response, columns = responses[-1], data.non_tensor_batch
    masks = data.batch.get("response_mask", columns.get("response_mask"))
    mask = [1] * len(response) if masks is None else masks[-1][: len(response)].tolist()
    own = own_part(tokenizer, prompts[-1], response, mask)
    added = {} if own.answer is None else {ANSWER_KEY: own.answer}
    if not all(mask):
        added[TRANSCRIPT_KEY] = tokenizer.decode(response, skip_special_tokens=True)
    if added:
        extras = columns.get("extra_info", [None] * len(data))
        columns["extra_info"] = np.array([{**(extra or {}), **added} for extra in extras], dtype=object)
    # With several outputs, verl's own mask does not line up with its padding, and its managers cut the response.
    if not all(mask) or len(data) > 1:
        _set_tokens(data, prompts, [*responses[:-1], own.ids])


def _unpadded(data: Any) -> tuple[list[list[int]], list[list[int]]]:
    prompts, responses, columns = data.batch["prompts"], data.batch["responses"], data.non_tensor_batch
    if "prompt_len" in columns:  # From an agent loop.
        in_prompt, in_response = ([slice(n) for n in columns[name]] for name in ("prompt_len", "response_len"))
    else:
        in_prompt, in_response = data.batch["attention_mask"].bool().tensor_split([prompts.shape[1]], dim=1)
    rows = range(len(data))
    return [prompts[n][in_prompt[n]].tolist() for n in rows], [responses[n][in_response[n]].tolist() for n in rows]


def _set_tokens(data: Any, prompts: list[list[int]], responses: list[list[int]]) -> None:
    def padded(rows: list[list[int]]) -> torch.Tensor:
        return pad_sequence([torch.tensor(row, dtype=torch.int64) for row in rows], batch_first=True)

    batch = data.batch
    batch["prompts"], batch["responses"] = padded(prompts), padded(responses)
    in_prompt, in_response = (padded([[1] * len(row) for row in rows]) for rows in (prompts, responses))
    batch["input_ids"] = torch.cat([batch["prompts"], batch["responses"]], 1)
    batch["attention_mask"], batch["response_mask"] = torch.cat([in_prompt, in_response], 1), in_response
    batch["position_ids"] = batch["attention_mask"].cumsum(1) - 1
    data.non_tensor_batch |= {"prompt_len": in_prompt.sum(1).numpy(), "response_len": in_response.sum(1).numpy()}


class _AddsAnswer:
    config: Any
    tokenizer: Any

    async def run_single(self, data: Any) -> dict:
        add_row(data, self.config)
        add_answer(data, self.tokenizer)
        return await super().run_single(data)  # type: ignore[misc]


class naive(_AddsAnswer, NaiveRewardManager):
    pass


class dapo(_AddsAnswer, DAPORewardManager):
    pass
