"""The prompts of a step, on their way from verl's data loader to the rollout."""

from collections.abc import Callable

import torch
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu

from grpo_plugins.hosts.common.outcomes import Row
from grpo_plugins.hosts.common.selection import PromptChooser
from grpo_plugins.hosts.verl.rollout.prompts import prompt_keys
from grpo_plugins.hosts.verl.stored_rows import ordered_uid


def number_prompts(batch: TensorDict, step: int, first_position: int) -> None:
    """Number the prompts. A prompt's place in its step gives its seed, and its order among the step's rows."""
    positions = range(first_position, first_position + len(batch))
    batch["grpo_position"] = torch.tensor(positions)
    tu.assign_non_tensor_stack(batch, "uid", [ordered_uid(step, position) for position in positions])


def chosen_prompts(
    chooser: PromptChooser, fetch_one: Callable[[], TensorDict], count: int, data_rows: int, step: int, seed: int
) -> TensorDict:
    def next_row() -> tuple[int, Row]:
        prompt = fetch_one()
        [key] = prompt_keys(prompt)
        # The worker reports the prompt's results under it. It is text because a key does not fit an int64.
        tu.assign_non_tensor_stack(prompt, "grpo_key", [f"{key:x}"])
        return key, {name: prompt[name][0] for name in prompt.keys()} | {"grpo_prompt": prompt}  # noqa: SIM118

    rows = chooser.choose(count, next_row, data_rows, step, seed)
    batch = tu.concat_tensordict([row["grpo_prompt"] for row in rows])
    tu.assign_non_tensor_data(batch, "global_steps", step)
    return batch
