"""Finds the reward plugin that a run selects, and shows it the parts of a row that verl's reward managers leave out."""

from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf

from grpo_plugins.core.rewards import Reward, bind_reward
from grpo_plugins.core.sources import sources_of
from grpo_plugins.errors import ConfigError
from grpo_plugins.rewards.verl_form import ROW_KEY, with_row

OUR_REWARDS = "pkg://grpo_plugins.rewards.scores"
MANAGERS = "pkg://grpo_plugins.hosts.verl.reward_managers"
_KEY = "reward.custom_reward_function"


def selected_reward(config: DictConfig, key: str = _KEY) -> Reward | None:
    """Return the run's reward plugin, or None if its reward function is not one."""
    function = OmegaConf.select(config, key)
    if function is None or function.get("path") != OUR_REWARDS:
        return None
    options: Any = OmegaConf.to_container(function.get("reward_kwargs") or OmegaConf.create(), resolve=True)
    return bind_reward(function.name, options, f"{key}.reward_kwargs")


def rewards_of_run(config: DictConfig) -> list[Reward]:
    named = [source for source in sources_of(config).values() if source.reward and not source.function]
    rewards = [selected_reward(config), *(bind_reward(str(source.reward), source.options) for source in named)]
    return list(filter(None, rewards))


def check_without_recipe(config: DictConfig) -> None:
    reward = selected_reward(config) or selected_reward(config, "custom_reward_function")  # verl's older key
    if reward is None:
        return
    reward.check()
    # These two can do without the prompt.
    needs_row = reward.takes_sample and reward.name not in ("math", "constraints")
    if needs_row and config.reward.reward_manager.source == "register":
        raise ConfigError(
            f"The reward {reward.name} reads the prompt or the row, which verl's reward managers do not pass on. Add: "
            f"reward.reward_manager.source=importlib reward.reward_manager.module.path={MANAGERS}"
        )


def add_row(data: Any, config: DictConfig) -> None:
    """Put the row into `extra_info`, but only for our own score functions.

    A user's may store or print its `extra_info`.
    """
    if not str(config.reward.custom_reward_function.path).startswith("pkg://grpo_plugins."):
        return
    columns, response = data.non_tensor_batch, data.batch["responses"][-1]
    row = {name: values[-1] for name, values in columns.items()}
    if ROW_KEY in (row.get("extra_info") or ()):  # by the reward worker, before one of our managers
        return
    length = row["response_len"] if "response_len" in row else data.batch["attention_mask"][-1, -len(response) :].sum()
    extra = with_row(row.pop("extra_info", None), row.get("raw_prompt"), row, response[:length].tolist())
    columns["extra_info"] = np.array([extra] * len(data), dtype=object)
