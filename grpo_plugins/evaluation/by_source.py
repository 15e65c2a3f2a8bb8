"""Reads the problems for a run with `sources`, each under the source whose reward is to score it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow as pa

from grpo_plugins.core.sources import Sources, source_finder
from grpo_plugins.data.settings import Task
from grpo_plugins.errors import ConfigError
from grpo_plugins.evaluation.problems import DEFAULT_WORDING, SOURCE_COLUMN, WordingFor, read_problems
from grpo_plugins.evaluation.references import require_math


def read_by_source(
    files: Sequence[Path],
    sources: Sources,
    task_of: Callable[[Path], str],
    tasks: Sequence[str],
    wording_for: WordingFor = DEFAULT_WORDING,
) -> tuple[dict[str, pa.Table], list[str]]:
    """A table for each source, and notes. `task_of` names the reward that suits a file that is in no source."""
    by_source, source_of = defaultdict(list), source_finder(sources)
    for file in files:
        by_source[source_of(file) or _suited(sources, file, task_of(file))].append(file)
    tables, notes, labels = {}, list[str](), set[str]()
    for name, found in by_source.items():
        task = Task.__members__.get(str(sources[name].reward))
        table, more = read_problems(found, task, wording_for)
        if all(map(source_of, found)):  # they are named as in the run's validation
            table = table.drop_columns(SOURCE_COLUMN).append_column(SOURCE_COLUMN, pa.repeat(name, len(table)))
        elif task == Task.math:
            require_math(table, tasks)
        own = set(table[SOURCE_COLUMN].to_pylist())
        if shared := labels & own:
            raise ConfigError(
                f"Problems with two rewards would both be reported as {min(shared)!r}. Evaluate them apart."
            )
        tables[name], notes, labels = table, notes + more, labels | own
    return tables, notes


def _suited(sources: Sources, file: Path, reward: str) -> str:
    names = [name for name, source in sources.items() if source.reward == reward]
    if not names or any(sources[name].options != sources[names[0]].options for name in names):
        raise ConfigError(
            f"{file} is in none of the run's sources, and {'several' if names else 'none'} of them would suit it. "
            "Evaluate it on its own, and name its reward with --task."
        )
    return names[0]
