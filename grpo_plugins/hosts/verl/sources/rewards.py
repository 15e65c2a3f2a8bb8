"""Sends each row to the reward of its source. Each source has a reward manager of its own, which verl loads."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from omegaconf import DictConfig, open_dict
from verl.trainer.ppo.reward import load_reward_manager
from verl.utils.reward_score import resolve_reward_preset

from grpo_plugins.core.sources import Source, sources_of
from grpo_plugins.errors import DataError
from grpo_plugins.hosts.verl.reward_managers import add_answer
from grpo_plugins.hosts.verl.reward_plugins import OUR_REWARDS, add_row
from grpo_plugins.hosts.verl.sources.dataset import FILES_OWN_SOURCE


def config_of_source(config: DictConfig, name: str) -> DictConfig:
    """The run's config, with this source's reward as its reward function."""
    source = sources_of(config)[name]
    if source.reward is None:
        return config
    own = copy.deepcopy(config)
    with open_dict(own):
        own.reward.custom_reward_function = _function(name, source)
    return own


def _function(name: str, source: Source) -> dict[str, Any]:
    # References, since a copy of a text such as a rubric would be searched for `${` once more.
    options = {option: f"${{sources.{name}.options.{option}}}" for option in source.options}
    path, function = source.function or (OUR_REWARDS, source.reward)
    return {"path": path, "name": function, "reward_kwargs": options}


def has_reward(config: DictConfig, row: Mapping[str, Any]) -> bool:
    """Whether the run has anything that could score a response to this data row."""
    reward, source = config.reward, str(row.get("data_source"))
    if reward.reward_model.enable or reward.reward_manager.source != "register":
        return True
    named = reward.custom_reward_function.path or (config.sources or {}).get(source, {}).get("reward")
    known = named or resolve_reward_preset(str(row.get(FILES_OWN_SOURCE) or source), preset=reward.preset)
    return bool(known) and row.get("reward_model") is not None


class Rewards:
    """The stand-in for verl's reward manager. A run without `sources` has one manager for all rows."""

    def __init__(self, config: DictConfig, tokenizer: Any, runs_manager: Any = None) -> None:
        self._tokenizer = tokenizer
        self._configs: dict[str | None, DictConfig] = {
            name: config_of_source(config, name) for name in sources_of(config)
        }
        self.managers = {name: load_reward_manager(own, tokenizer) for name, own in self._configs.items()}
        if not self.managers:
            self._configs, self.managers = (
                {None: config},
                {None: runs_manager or load_reward_manager(config, tokenizer)},
            )

    async def run_single(self, data: Any) -> dict:
        columns = data.non_tensor_batch
        source = None if None in self.managers else str(columns["data_source"][-1])
        if source not in self.managers:
            raise DataError(f"A row with the data_source {source} comes from a file that is in no source.")
        # A user's function may choose its rule by the data_source, and was written for the names in the files.
        if FILES_OWN_SOURCE in columns and (own := columns[FILES_OWN_SOURCE][-1]) is not None:
            columns["data_source"] = np.array([own] * len(data))
        add_row(data, self._configs[source])
        add_answer(data, self._tokenizer)
        return await self.managers[source].run_single(data)
