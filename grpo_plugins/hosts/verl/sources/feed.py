"""A step's prompts from a mixture of sources, in the place of verl's data loader."""

from collections import Counter
from functools import partial
from typing import Any

from omegaconf import DictConfig
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.utils.dataset.rl_dataset import collate_fn

from grpo_plugins.core.sources import sources_of, weights_of
from grpo_plugins.errors import DataError, raise_all
from grpo_plugins.hosts.common.mixture import Mixture
from grpo_plugins.hosts.common.selection import PromptChooser
from grpo_plugins.hosts.verl.rollout.feed import chosen_prompts


def is_mixed(config: DictConfig) -> bool:
    return any(source.training_files for source in sources_of(config).values())


def mixture_of(config: DictConfig, dataset: Any) -> Mixture:
    sources = sources_of(config)
    rows = {name: dataset.rows_of(name) for name, source in sources.items() if source.training_files}
    sizes = {name: len(found) for name, found in rows.items()}
    advice = "Raise data.max_prompt_length or data.train_max_samples, or give it the weight 0."
    raise_all([f"The source {name} has no usable row. {advice}" for name in rows if not sizes[name]], DataError)
    return Mixture(rows, weights_of(sources, sizes), config.data.shuffle, config.data.seed)


def mixed_prompts(
    mixture: Mixture, dataset: Any, sources: list[str], chooser: PromptChooser | None, step: int, seed: int
) -> TensorDict:
    """One prompt from each of `sources`. A chooser picks within each source, so it cannot change their shares."""

    def fetch(*names: str) -> TensorDict:
        return tu.get_tensordict(collate_fn([dataset[mixture.next_row(name)] for name in names]))

    if chooser is None:
        batch = fetch(*sources)
    else:
        parts = [
            chosen_prompts(chooser, partial(fetch, name), count, len(mixture.rows[name]), step, seed)
            for name, count in sorted(Counter(sources).items())
        ]
        # A mini-batch is a run of prompts, so the sources go back into their turns.
        places = sorted(range(len(sources)), key=sources.__getitem__)
        batch = tu.index_select_tensor_dict(
            tu.concat_tensordict(parts), sorted(range(len(places)), key=places.__getitem__)
        )
    tu.assign_non_tensor_data(batch, "global_steps", step)
    return batch
