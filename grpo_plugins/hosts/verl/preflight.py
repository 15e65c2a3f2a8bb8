"""Everything that can be known about a run before Ray starts."""

from collections.abc import Collection

import verl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from grpo_plugins.errors import ConfigError, raise_all
from grpo_plugins.hosts.verl.conflicts import Conflicts
from grpo_plugins.hosts.verl.data_checks import data_problems
from grpo_plugins.hosts.verl.drop_in_checks import drop_in_problems
from grpo_plugins.hosts.verl.local.checks import local_problems
from grpo_plugins.hosts.verl.run_folder import resume_problems
from grpo_plugins.hosts.verl.settings import get, method_of
from grpo_plugins.method import Method

TESTED_VERL = "0.9.1"


def preflight(config: DictConfig) -> None:
    """Check a config as Hydra composed it, with its `hydra` node."""
    overrides = OverridesParser.create().parse_overrides(list(config.hydra.overrides.task))
    typed = {override.key_or_group for override in overrides}
    if "grpo" not in config:
        raise_all(drop_in_problems(config, typed) + local_problems(config))
        return
    method = checked_method(config, typed, sweep=get(config, "hydra.mode") == RunMode.MULTIRUN)
    raise_all(resume_problems(config, method) or data_problems(config, method))


def checked_method(config: DictConfig, typed: Collection[str] = (), sweep: bool = False) -> Method:
    if verl.__version__ != TESTED_VERL:
        raise ConfigError(f"Recipes are tested on verl {TESTED_VERL} only, and verl {verl.__version__} is installed.")
    method = method_of(config)
    conflicts = Conflicts(config, method, typed)
    raise_all(conflicts.all() + ([] if sweep else conflicts.unused_options()) + local_problems(config))
    return method
