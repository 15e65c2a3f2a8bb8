"""Plans an evaluation of one or several models: the same problems and settings for all, on as few engines as serve."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow.parquet
from omegaconf import DictConfig

from grpo_plugins.core.packages import BUILT_IN
from grpo_plugins.core.recipe_files import members
from grpo_plugins.core.sources import sources_of
from grpo_plugins.data.settings import Task
from grpo_plugins.errors import ConfigError
from grpo_plugins.evaluation.by_source import read_by_source
from grpo_plugins.evaluation.problems import WordingFor, overlap_notes, read_problems
from grpo_plugins.evaluation.references import require_math
from grpo_plugins.evaluation.results import UNFINISHED, problem_digests, write_results
from grpo_plugins.evaluation.settings import EvalSettings
from grpo_plugins.evaluation.subject import Subject
from grpo_plugins.hosts.verl.evaluation.recipe import (
    EvaluationRecipe,
    check_evaluation,
    keeps_the_machine,
    sampling_of,
    task_for,
)
from grpo_plugins.hosts.verl.evaluation.wording import shared_wording
from grpo_plugins.hosts.verl.launch import Launch
from grpo_plugins.hosts.verl.reward_plugins import selected_reward
from grpo_plugins.hosts.verl.settings import get
from grpo_plugins.hosts.verl.sources.rewards import config_of_source
from grpo_plugins.provenance import PROMPTING, REWARD, REWARD_FILE, REWARD_NAME, content, made_from
from grpo_plugins.toys.assets import located


@dataclass(frozen=True)
class Engine:
    """One start of verl, which evaluates its models in turn."""

    folder: Path
    generations: dict[str, Path]
    """The file to which verl writes each model's responses, by the model's label."""
    launch: Launch
    conditions: dict[str, Any]
    """What eval.json records of how the responses were drawn and scored."""

    @property
    def command(self) -> list[str]:
        return [*self.launch.command, "run_dir=null"]


class Evaluation:
    def __init__(self, subjects: Mapping[str, Subject], settings: EvalSettings, out: Path) -> None:
        """Plan the evaluation.

        The keys of `subjects` are labels, which also name the folders for the results under `out`.
        """
        self._subjects, self._out, self._n = dict(subjects), out, settings.n
        given_data = bool(settings.files)
        settings = replace(settings, files=settings.files or _validation_files(subjects))
        if len(subjects) > 1:
            settings = _with_the_longest_limit(settings, subjects)
        if not keeps_the_machine(settings.overrides):
            self._subjects = {label: subject.as_export() for label, subject in subjects.items()}
        elif len(subjects) > 1:
            self._subjects = {label: subject.as_shards() for label, subject in subjects.items()}
        self._recipes = {label: EvaluationRecipe(subject, settings) for label, subject in self._subjects.items()}
        first = next(iter(self._recipes.values()))
        wording_for = cache(partial(shared_wording, subjects))
        self._problems, self._notes = _read(settings.files, first, given_data, wording_for)
        tables = list(self._problems.values())
        self._count = sum(map(len, tables))
        self._digests = {source: digest for table in tables for source, digest in problem_digests(table).items()}
        self._overlaps = _overlaps(tables, subjects)

    @property
    def responses_each(self) -> int:
        return self._count * self._n

    def checked_engines(self, check: Callable[[str, list[str], Path], Launch]) -> list[Engine]:
        """Return the checked starts of verl.

        Models share one if their recipes differ only in the weights that are loaded over the model.
        """
        (work := self._out / "verl").mkdir(exist_ok=True)
        files = {name: work / f"problems{name and '-'}{name}.parquet" for name in self._problems}
        for name, table in self._problems.items():
            pyarrow.parquet.write_table(table, files[name])
        problems = files.get("") or files
        groups: dict[tuple[str, ...], list[str]] = {}
        for label, recipe in self._recipes.items():
            groups.setdefault((recipe.as_yaml(problems, {}), *recipe.overrides), []).append(label)
        engines = []
        for number, labels in enumerate(groups.values(), start=1):
            folder = work if len(groups) == 1 else work / f"engine-{number}"
            folder.mkdir(exist_ok=True)
            generations = {label: folder / f"generations-{place}.jsonl" for place, label in enumerate(labels)}
            for path in generations.values():
                path.unlink(missing_ok=True)
                path.with_suffix(UNFINISHED).unlink(missing_ok=True)
            recipe, weights = self._recipes[labels[0]], {generations[label]: self._subjects[label] for label in labels}
            (folder / "eval.yaml").write_text(recipe.as_yaml(problems, weights), encoding="utf-8")
            launch = check(str(folder / "eval.yaml"), recipe.overrides, folder)
            for subject in weights.values():
                check_evaluation(launch.config, subject)
            engines.append(Engine(folder, generations, launch, self._conditions(launch.config)))
            _require_alike(engines[0], engines[-1])
        return engines

    def describe(self, engine: Engine) -> list[str]:
        call = engine.launch.reward_failure or engine.launch.findings.get("reward")
        rows = {
            "model": ", ".join(label or subject.weights for label, subject in self._subjects.items()),
            "samples": f"{self._count:,} problems x {self._n}",
            "sampling": ", ".join(f"{key}={value}" for key, value in engine.conditions["sampling"].items()),
            "reward": f"\n{'':<10}".join([engine.conditions["reward"], *(call or "").splitlines()]),
        }
        overlaps = dict.fromkeys(line for lines in self._overlaps.values() for line in lines)
        return [*self._notes, *overlaps, *(f"{key:<10}{value}" for key, value in rows.items())]

    def write_results(self, engine: Engine) -> dict[str, dict[str, Any]]:
        """Score each model whose generations are whole."""
        results = {}
        for label, path in engine.generations.items():
            if path.exists():
                record = engine.conditions | {"notes": [*self._notes, *self._overlaps.get(label, [])]}
                results[label] = write_results(path, self._out / label, self._subjects[label], record, self._digests)
        return results

    def _conditions(self, config: DictConfig) -> dict[str, Any]:
        inputs = made_from(config, (*REWARD, *PROMPTING))
        # Our rewards are known by name, and each release may mend them.
        if "pkg://grpo_plugins." in str(inputs[REWARD_FILE]) or config.sources:
            inputs[BUILT_IN] = version(BUILT_IN)
        return {"n": self._n, "sampling": sampling_of(config), "reward": _reward_name(config), "made_from": inputs}


def _read(
    files: Sequence[Path], recipe: EvaluationRecipe, given: bool, wording_for: WordingFor
) -> tuple[dict[str, pyarrow.Table], list[str]]:
    """The problems by the source that scores them, or all under "", and notes on how they were read."""
    if recipe.sources:
        return read_by_source(files, recipe.sources, lambda file: task_for([file]), members("task"), wording_for)
    problems, notes = read_problems(files, recipe.task, wording_for)
    if recipe.task == Task.math and given and not recipe.reward_was_chosen:
        require_math(problems, members("task"))
    return {"": problems}, notes


def _reward_name(config: DictConfig) -> str:
    if sources := sources_of(config):
        return ", ".join(f"{_function_name(config_of_source(config, name))} for {name}" for name in sources)
    return _function_name(config)


def _function_name(config: DictConfig) -> str:
    if plugin := selected_reward(config):
        return plugin.name
    if path := get(config, REWARD_FILE):
        return f"{get(config, REWARD_NAME)} in {path.removeprefix('pkg://')}"
    if get(config, "reward.reward_model.enable"):
        return f"model {get(config, 'reward.reward_model.model_path')}"
    return "that verl has for each data_source"


def _validation_files(subjects: Mapping[str, Subject]) -> tuple[Path, ...]:
    choices = {
        tuple(content(str(file)) for file in files): files for files in map(Subject.validation_files, subjects.values())
    }
    if len(choices) > 1:
        raise ConfigError("The runs were validated on different files. Name the problems with --data.")
    return next(iter(choices.values()))


def _overlaps(tables: Sequence[pyarrow.Table], subjects: Mapping[str, Subject]) -> dict[str, list[str]]:
    """Return warnings about the problems that each run was trained on. Runs with the same data share one search."""
    search = cache(lambda *data: [line for table in tables for line in overlap_notes(table, *data)])
    warnings = {}
    for label, subject in subjects.items():
        if subject.run and subject.run_settings and (files := subject.run_settings["data"]["train_files"]):
            names = tuple(map(located, [files] if isinstance(files, str) else files))
            warnings[label] = search(names, subject.run_settings["data"].get("prompt_key", "prompt"))
    return warnings


def _with_the_longest_limit(settings: EvalSettings, subjects: Mapping[str, Subject]) -> EvalSettings:
    """Give every model the longest of the runs' response limits.

    A shorter limit would cut off the responses of the runs that were trained to write more.
    """
    limits = {
        (each.run_settings or {})["actor_rollout_ref"]["rollout"]["response_length"] for each in subjects.values()
    }
    return replace(settings, max_tokens=settings.max_tokens or max(limits))


def _require_alike(first: Engine, other: Engine) -> None:
    ours, theirs = (engine.conditions["sampling"] | engine.conditions["made_from"] for engine in (first, other))
    if keys := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        raise ConfigError(
            f"{list(first.generations)[-1]} and {list(other.generations)[-1]} were trained with different "
            f"{', '.join(keys)}, so their scores could not be compared. Choose one value for all: with --temperature, "
            "--top-p, --task or an override."
        )
