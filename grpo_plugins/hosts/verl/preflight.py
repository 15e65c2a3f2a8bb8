"""Everything that can be known about a run before Ray starts."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import verl
from hydra.types import RunMode
from omegaconf import DictConfig
from pydantic import TypeAdapter, ValidationError

from grpo_plugins.errors import ConfigError, raise_all
from grpo_plugins.hosts.verl.conflicts import Conflicts
from grpo_plugins.hosts.verl.data_checks import data_problems
from grpo_plugins.hosts.verl.drop_in_checks import drop_in_problems
from grpo_plugins.hosts.verl.local.checks import local_problems
from grpo_plugins.hosts.verl.run_folder import resume_problems
from grpo_plugins.hosts.verl.settings import ACTOR, ROLLOUT, get, method_of
from grpo_plugins.hosts.verl.user_settings import overridden_by_recipe, typed_keys
from grpo_plugins.method import Method
from grpo_plugins.options import Count, NonNegative

TESTED_VERL = "0.9.1"
NUMBERS = {
    "data.train_batch_size": Count,
    f"{ACTOR}.ppo_epochs": Count,
    f"{ROLLOUT}.n": Count,
    f"{ROLLOUT}.response_length": Count,
    f"{ROLLOUT}.temperature": NonNegative,
}


def preflight(config: DictConfig) -> None:
    """Check a config as Hydra composed it, with its `hydra` node."""
    typed = typed_keys(config)
    if "grpo" not in config:
        raise_all(drop_in_problems(config, typed) + local_problems(config))
        return
    method = checked_method(config, typed, sweep=get(config, "hydra.mode") == RunMode.MULTIRUN)
    raise_all(overridden_by_recipe(config) or resume_problems(config, method) or data_problems(config, method))


def checked_method(config: DictConfig, typed: Collection[str] = (), sweep: bool = False) -> Method:
    if verl.__version__ != TESTED_VERL:
        raise ConfigError(f"Recipes are tested on verl {TESTED_VERL} only, and verl {verl.__version__} is installed.")
    raise_all(list(_bad_numbers(config)))
    method = method_of(config)
    _rehearse(method)
    conflicts = Conflicts(config, method, typed)
    raise_all(conflicts.all() + ([] if sweep else conflicts.unused_options()) + local_problems(config))
    return method


def _bad_numbers(config: DictConfig) -> Iterator[str]:
    for key, kind in NUMBERS.items():
        try:
            TypeAdapter(kind).validate_python(get(config, key), strict=True)
        except ValidationError as error:
            yield f"{key}={get(config, key)}: {error.errors()[0]['msg']}."


def _rehearse(method: Method) -> None:
    """A plugin can compare its options with the run only when it is called, so call it once."""
    try:
        method.estimate([0, 1], [0, 0], [1, 1], [False, False], defaultdict(lambda: [1, 1]))
    except ConfigError:
        raise
    except Exception:  # the made-up rows need not suit it
        return
