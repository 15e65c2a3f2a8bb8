"""The `sources` block of a recipe: the data as parts, each with its files, its reward and its weight."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from omegaconf import DictConfig, OmegaConf
from pydantic import BaseModel, BeforeValidator

from grpo_plugins.api.options import STRICT, NonNegative, validate
from grpo_plugins.errors import ConfigError, raise_all

Files = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_NAME = re.compile(r"[\w-]+", re.ASCII)
_FUNCTION = re.compile(r"(.+\.py|pkg://[\w./]+)(?::(\w+))?")


class Source(BaseModel):
    model_config = STRICT

    files: Files = []
    val_files: Files | None = None
    """The validation files. By default they are those that `prepare` wrote beside `files`."""
    reward: str | None = None
    """The reward's name, or a function in verl's form. By default it is the run's own reward function."""
    options: dict[str, Any] = {}
    weight: NonNegative | None = None

    @property
    def function(self) -> tuple[str, str] | None:
        """The file or module and the name, if the reward is a function in verl's form rather than a plugin."""
        found = _FUNCTION.fullmatch(self.reward or "")
        return (found[1], found[2] or "compute_score") if found else None

    @property
    def training_files(self) -> list[str]:
        return [] if self.weight == 0 else self.files

    @property
    def validation_files(self) -> list[str]:
        if self.val_files is not None:
            return self.val_files
        beside = (str(Path(file).with_suffix(".val.parquet")) for file in self.files)
        return [file for file in beside if os.path.isfile(os.path.expanduser(file))]


Sources = dict[str, Source]


def sources_of(config: Mapping[Any, Any]) -> Sources:
    """Return the config's sources, which may be none. Raise one error with all the faults."""
    block: Any = config.get("sources") or {}
    if isinstance(block, DictConfig):
        block = OmegaConf.to_container(block, resolve=True)
    if not isinstance(block, dict) or not all(isinstance(each, dict | None) for each in block.values()):
        raise ConfigError("`sources` gives each source a name, as in `sources: {NAME: {files: FILE, reward: math}}`.")
    problems: list[str] = []
    sources = {}
    for name, settings in block.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            problems.append(f"sources: the name {name!r} must be text made of letters, digits, _ and -.")
        elif settings is not None and (source := validate(Source, settings, f"sources.{name}", problems)):
            sources[name] = source
            if not source.files and (source.weight or not source.val_files):
                problems.append(f"sources.{name}.files is required.")
    owners = Counter(file for source in sources.values() for file in _normalized(source))
    problems += [
        f"sources: {file} is in several sources, and can have one reward." for file in owners if owners[file] > 1
    ]
    raise_all(problems)
    return sources


def source_finder(sources: Sources) -> Callable[[str | Path], str | None]:
    """A function that gives the name of the source that a file is in, if it is in one."""
    owners = {file: name for name, source in sources.items() for file in _normalized(source)}
    return lambda file: owners.get(_normal(file))


def weights_of(sources: Sources, sizes: Mapping[str, int]) -> dict[str, float]:
    """Return the weight of each source that is trained on.

    If none has a weight, each gets its size; otherwise a missing one is 1.
    """
    given = {name: source.weight for name, source in sources.items() if source.training_files}
    by_size = not any(given.values())
    return {name: sizes[name] if by_size else weight or 1 for name, weight in given.items()}


def refuse_sources(recipe: Mapping[Any, Any], host: str, instead: str) -> None:
    if recipe.get("sources"):
        raise ConfigError(f"The recipe has `sources`, which only verl reads. On {host}, remove them and {instead}.")


def _normalized(source: Source) -> set[str]:
    return set(map(_normal, [*source.files, *source.validation_files]))


def _normal(file: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(file))
