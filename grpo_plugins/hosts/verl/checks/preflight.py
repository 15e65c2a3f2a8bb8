"""Everything that can be known about a recipe's run before Ray starts."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig
from ray._private import auto_init_hook

from grpo_plugins.core.config import selected_names
from grpo_plugins.core.method import Method
from grpo_plugins.core.recipe_files import check_choices
from grpo_plugins.core.references import check_references
from grpo_plugins.core.rehearsal import rehearse
from grpo_plugins.core.sources import sources_of
from grpo_plugins.errors import GrpoError, raise_all
from grpo_plugins.hosts.verl.checks import changes, reward
from grpo_plugins.hosts.verl.checks.agent_loops import agent_loop_problems
from grpo_plugins.hosts.verl.checks.conflicts import Conflicts
from grpo_plugins.hosts.verl.checks.data import DataReview, require_reward_extra
from grpo_plugins.hosts.verl.checks.data_files import DataFile, find_splits
from grpo_plugins.hosts.verl.checks.engines import architecture, engine_problems, mixed_engines
from grpo_plugins.hosts.verl.checks.ignored import ignored_settings, with_reward_keys_moved
from grpo_plugins.hosts.verl.checks.machine import local_problems
from grpo_plugins.hosts.verl.checks.model_files import ModelUnreadable, load_model_files
from grpo_plugins.hosts.verl.checks.nodes import cluster_address
from grpo_plugins.hosts.verl.checks.numbers import type_problems
from grpo_plugins.hosts.verl.checks.recipe_keys import unread_keys_of_packages
from grpo_plugins.hosts.verl.checks.sizes import shape_problems, size_problems
from grpo_plugins.hosts.verl.checks.sources import describe_sources, source_problems
from grpo_plugins.hosts.verl.checks.teachers import teacher_model_problems, teacher_problems
from grpo_plugins.hosts.verl.checks.typed_keys import typed_keys
from grpo_plugins.hosts.verl.run.resuming import resume_problems
from grpo_plugins.hosts.verl.run.seeds import apply_seed, seed_problems
from grpo_plugins.hosts.verl.settings import MODEL, adopt_trainer_mode, get, method_of


class Review:
    """Gathers a run's problems, so that one edit can fix them all. `conclude` raises them.

    `config` is as Hydra composed it, with its `hydra` node. Making a review checks the settings.
    """

    def __init__(self, config: DictConfig) -> None:
        # The checks try the plugins. One that calls Ray would start it here, with none of the run's settings.
        auto_init_hook.enable_auto_connect = False
        check_references(config)
        check_choices(config.hydra.runtime.choices)
        sources_of(config)  # the data's keys follow from them
        raise_all([*unread_keys_of_packages(config), *seed_problems(config, typed_keys(config))])
        apply_seed(config)
        if get(config, "hydra.mode") != RunMode.MULTIRUN:  # there it is too late, and Conflicts says what to write
            adopt_trainer_mode(config)
        self.method, self.typed = _method(config), typed_keys(config)
        self.model: Any = None
        self.training_files: list[DataFile] = []
        self._validation_files: list[DataFile] = []
        self.findings: dict[str, str] = {}
        """A line on each data split, and on the reward."""
        self.changes: list[str] = []
        """What the recipe changes, as lines to print."""
        self.problems = ignored_settings(config, self.typed)
        # The other checks see the run as it will be once that advice is taken.
        self.config = with_reward_keys_moved(config, self.typed) if self.problems else config
        self.problems += self._setting_problems()
        with self.going_on():
            require_reward_extra(self.config)
        if before := changes.without_recipe(config):
            self.problems += changes.replaced_choices(config, before, self.typed)
            self.changes = changes.describe_changes(config, before, self.method)

    def _setting_problems(self) -> Iterator[str]:
        config, method = self.config, self.method
        yield from Conflicts(config, method, self.typed).all()
        if get(config, "hydra.mode") != RunMode.MULTIRUN:  # a sweep's other runs may use them
            yield from _unused_options(method, self.typed)
        yield from source_problems(config, self.typed)
        yield from local_problems(config)
        yield from engine_problems(config, method)
        yield from teacher_problems(config, method, self.typed)
        yield from size_problems(config)
        yield from resume_problems(config, method)
        if config.store_samples == "all" and not config.run_dir:
            yield "store_samples=all has no effect without a folder for them. Add run_dir=DIR."

    @contextlib.contextmanager
    def going_on(self) -> Iterator[None]:
        """Notes the problems that the block raises, and goes on after it."""
        try:
            yield
        except GrpoError as error:
            self.problems += error.problems
        except Exception:
            if not self.problems:  # otherwise it most likely follows from one of them
                raise

    def read_inputs(self, must_be_here: bool, quick: bool) -> None:
        """Checks the model and the data. Those of a cluster need only exist on its nodes."""
        config, splits = self.config, []
        with self.going_on():
            splits = find_splits(config, must_be_here)
        if any(split.files for split in splits) or os.path.isdir(os.path.expanduser(get(config, f"{MODEL}.path"))):
            with self.going_on():
                self._read_model(must_be_here)
        if self.model is not None or not get(config, f"{MODEL}.external_lib"):
            with self.going_on():
                self.problems += agent_loop_problems(config, splits, must_be_here)
        if self.model is None:
            return
        data = DataReview(config, self.method, self.model.tokenizer, quick)
        for split in splits:
            with self.going_on():
                self.findings["training data" if split.training else "validation data"] = data.of(split)
                if split.training:
                    self.training_files = [file for file in split.files if file.length]
                else:
                    self._validation_files = split.files
        if splits and (lines := describe_sources(config, *splits)):
            self.findings["sources"] = lines
        with self.going_on():
            if splits and (overlap := data.overlap(*splits)):
                self.findings["overlap"] = overlap

    def _read_model(self, must_be_here: bool) -> None:
        try:
            self.model = load_model_files(self.config)
        except ModelUnreadable as error:
            if must_be_here:
                raise
            print(f"grpo-plugins: the model and the data were not checked. {error}")
            return
        shape = self.model.hf_config.get_text_config().to_dict()
        self.problems += shape_problems(self.config, shape) + architecture(self.config, shape)
        self.problems += teacher_model_problems(self.config, self.method, self.model, must_be_here)

    def call_reward(self) -> str | None:
        """Call the reward, and return why any call failed. On other rows, or on the cluster, the function may work."""
        if not self.training_files:
            return None
        seconds = self.config.reward_timeout if "reward_timeout" in self.typed else reward.SECONDS
        arguments = self.config, self.method, self.model.tokenizer, self.training_files, seconds
        self.findings["reward"], failure = reward.check_reward(*arguments, self._validation_files)
        return failure

    def conclude(self) -> None:
        raise_all(list(dict.fromkeys(self.problems)))


def preflight(config: DictConfig) -> None:
    """The checks under verl's own command. They read all the data that is on this machine."""
    review = Review(config)
    review.read_inputs(must_be_here=cluster_address(config) is None, quick=bool(review.problems))
    # The reward function is called only to learn whether it reports a column that the data lacks.
    if any(reward.missing_columns(review.method, set(), file) for file in review.training_files):
        # On a cluster, the function may load only on the nodes.
        with review.going_on(), contextlib.suppress(reward.RewardUnloadable):
            review.call_reward()
    review.conclude()
    if "overlap" in review.findings:
        print(f"grpo-plugins: {review.findings['overlap']}")
    for line in review.changes:
        print(f"grpo-plugins: {line}")


def checked_settings(config: DictConfig) -> Method:
    """The checks that need neither the data nor the model."""
    review = Review(config)
    review.conclude()
    return review.method


def checked_method(config: DictConfig) -> Method:
    """What can be checked without the command line, for a launch that goes round Hydra's callback."""
    method = _method(config)
    problems = Conflicts(config, method, typed=()).all() + local_problems(config)
    raise_all([*problems, *source_problems(config, ()), *teacher_problems(config, method, ())])
    return method


def _method(config: DictConfig) -> Method:
    """Build the method, or raise at once, since no other check can run without sound numbers and a method."""
    raise_all([*type_problems(config), *mixed_engines(config)])
    method = method_of(config)
    rehearse(method)  # a plugin can compare its options with the run only when it is called
    return method


def _unused_options(method: Method, typed: Collection[str]) -> Iterator[str]:
    for key in sorted(set(typed) - rehearse(method).passed_on.keys()):
        if key.startswith("grpo.options.") and (name := key.split(".")[2]) not in selected_names(method.config):
            yield f"{key} has no effect: the method does not use {name}. Select it, or remove the option."
