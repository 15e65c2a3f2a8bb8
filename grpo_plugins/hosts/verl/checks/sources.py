"""What a run with `sources` must agree on, and a line on each source."""

from collections import Counter
from collections.abc import Collection, Iterator

from omegaconf import DictConfig

from grpo_plugins.core.rewards import bind_reward
from grpo_plugins.core.sources import Source, sources_of, weights_of
from grpo_plugins.errors import GrpoError
from grpo_plugins.hosts.verl.checks.data_files import Split
from grpo_plugins.hosts.verl.settings import get

FUNCTION = "reward.custom_reward_function"
# With the reason why each cannot be set.
_REPLACED = {
    "data.custom_cls.path": "Sources are read by a data set class of ours",
    "data.gen_batch_size": "Sources are drawn a batch at a time",
    "reward.reward_model.enable": "It would be no source's reward. Serve the model, and use the reward judge",
    "reward.preset": "Each source names its own reward",
    "reward.sandbox_fusion.url": "Give a source the reward sandbox_fusion, with the option url",
}


def source_problems(config: DictConfig, typed: Collection[str]) -> Iterator[str]:
    if not (sources := sources_of(config)):
        if get(config, "hydra.runtime.choices.task") == "sources":
            yield "+task=sources needs `sources`, in the recipe file or as overrides."
        return
    for key, reason in _REPLACED.items():
        if get(config, key):
            yield f"{key} cannot go with `sources`. {reason}."
    files = [file for source in sources.values() for file in source.training_files]
    if config.trainer.val_only:
        pass
    elif not files:
        yield "No source is trained on. Give one of them files, and a weight above 0."
    elif config.data.train_files != files:
        yield "`sources` name the training data. Leave out data.train_files, and use +task=sources."
    elif not config.data.val_files:
        yield "No source has validation data, and verl needs some. Set sources.NAME.val_files for one at least."
    if f"{FUNCTION}.path" in typed and all(source.reward for source in sources.values()):
        yield f"{FUNCTION} has no effect, since every source names its reward. Remove it, or a source's `reward`."
    for name, source in sources.items():
        try:
            yield from _reward_problems(config, name, source)
        except GrpoError as error:
            yield from (each if f"sources.{name}" in each else f"sources.{name}: {each}" for each in error.problems)


def _reward_problems(config: DictConfig, name: str, source: Source) -> Iterator[str]:
    key = f"sources.{name}"
    if source.reward is None:
        if not get(config, f"{FUNCTION}.path"):
            yield f"{key}.reward is required: a name from `grpo-plugins list`, or FILE.py:FUNCTION."
        elif source.options:
            yield f"{key}.options has no effect without {key}.reward."
    elif not source.function:
        bind_reward(source.reward, source.options, f"{key}.options").check()


def describe_sources(config: DictConfig, training: Split, validation: Split) -> str:
    """Return a line on each source. The sizes are those of the files, before over-long prompts are dropped."""
    sources, (sizes, held_out) = sources_of(config), map(_rows_by_source, (training, validation))
    if not sources or training.elsewhere or not training.files or config.trainer.val_only:
        return ""
    weights = weights_of(sources, sizes)
    lines = []
    for name, source in sources.items():
        prompts = config.data.train_batch_size * weights.get(name, 0) / (sum(weights.values()) or 1)
        drawn = f"{sizes[name]:,} rows, {prompts:.3g} a step" if name in weights else "not trained on"
        tested = f"{held_out[name]:,} held out" if held_out[name] else "not validated"
        lines.append(f"{name}: {drawn}, {tested}; reward {source.reward or get(config, f'{FUNCTION}.name')}")
    return "\n".join(lines)


def _rows_by_source(split: Split) -> Counter[str]:
    sizes = Counter[str]()
    for file in split.files:
        sizes[str(file.source)] += file.length
    return sizes
