"""A data set for verl's `data.custom_cls` whose files may differ in their columns and in their types."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np
from omegaconf import DictConfig, open_dict
from verl.utils.dataset.rl_dataset import RLHFDataset

from grpo_plugins.core.sources import source_finder, sources_of
from grpo_plugins.hosts.verl.settings import ROLLOUT, get

FILES_OWN_SOURCE = "grpo_file_data_source"
"""The column that keeps a row's `data_source` as its file has it, once the name of its source has taken that place."""


def use_mixed_files(config: DictConfig) -> None:
    """Have verl read its data through `MixedFiles`.

    verl's own class joins the files into one table, and fails unless their types agree.
    """
    data = config.data
    several = any(not isinstance(files, str) and len(files) > 1 for files in (data.train_files, data.val_files))
    if (several or config.sources) and not data.custom_cls.path:
        source_of = source_finder(sources_of(config))
        names = [name for files in (data.train_files, data.val_files) for name in _listed(files)]
        with open_dict(data):
            data.custom_cls.update(path=f"pkg://{__name__}", name=MixedFiles.__name__)
            data.custom_cls.source_of_file = {name: source_of(name) for name in names}
            data.custom_cls.default_agent_loop = get(config, f"{ROLLOUT}.agent.default_agent_loop")


def with_source(row: dict[str, Any], source: str | None) -> dict[str, Any]:
    return row | {"data_source": source, FILES_OWN_SOURCE: row.get("data_source")} if source else row


def _listed(files: Any) -> list[str]:
    return [files] if isinstance(files, str) else list(files)


class MixedFiles(RLHFDataset):
    """Several files as one data set.

    Each file is a data set of verl's own. Agent loops call the methods that this class inherits.
    """

    def __init__(self, data_files: Any, config: DictConfig, max_samples: int = -1, **arguments: Any) -> None:
        files, settings = _listed(data_files), config.custom_cls
        self._parts = [RLHFDataset(file, config=config, **arguments) for file in files]
        self._sources = [settings.source_of_file[file] for file in files]
        self._starts = [0, *accumulate(map(len, self._parts))]
        self._default_loop = settings.default_agent_loop
        # verl stacks a batch by column, so every row must have them all.
        firsts = [
            with_source(part[0], name) for part, name in zip(self._parts, self._sources, strict=True) if len(part)
        ]
        self._columns = list(dict.fromkeys(column for row in firsts for column in row))
        self._kept = np.arange(total := self._starts[-1])
        if 0 < max_samples < total:  # as verl chooses them
            chance = np.random.default_rng(config.seed)
            self._kept = chance.choice(total, max_samples, replace=False) if config.shuffle else np.arange(max_samples)

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, item: int) -> dict[str, Any]:
        number = int(self._kept[item])
        part = bisect_right(self._starts, number) - 1
        own = with_source(self._parts[part][number - self._starts[part]], self._sources[part])
        # Plugins look in extra_info for a column that a row lacks, and a blank would hide what is there.
        extra = own["extra_info"] if isinstance(own.get("extra_info"), dict) else {}
        row = {column: extra.get(column) for column in self._columns} | own
        if "agent_name" in row and own.get("agent_name") is None:
            row["agent_name"] = self._default_loop
        return row

    def rows_of(self, source: str) -> np.ndarray:
        parts = np.searchsorted(self._starts, self._kept, side="right") - 1
        return np.flatnonzero(np.array([name == source for name in self._sources])[parts])
