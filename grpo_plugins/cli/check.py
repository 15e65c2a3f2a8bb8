"""`grpo-plugins check`, and the same checks and description for `train`."""

import gc
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_plugins.errors import GrpoError, raise_all
from grpo_plugins.hosts.common.versions import require_allowed

if TYPE_CHECKING:
    from grpo_plugins.hosts.verl.launch import Launch

Recipe = Annotated[str, typer.Argument(help="A name from `grpo-plugins list`, or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Hydra overrides, such as +task=math or grpo.options.abc.eps3=0.1.")
]


def check(recipe: Recipe, overrides: Overrides = None) -> None:
    """Check a run without starting it."""
    with tempfile.TemporaryDirectory() as scratch:
        launch = checked_launch(recipe, overrides or [], Path(scratch), starting=False)
    if launch.reward_failure:
        raise GrpoError(launch.reward_failure)
    print(describe(launch), *launch.changes, "No problems found.", sep="\n")


def checked_launch(recipe: str, overrides: list[str], out: Path, starting: bool = True) -> "Launch":
    """Compose and check a run. `starting` also checks what it needs of this machine."""
    from grpo_plugins.core.recipe_files import find_recipe

    find_recipe(recipe)  # a misspelled name need not wait for verl's import
    with importing_verl():
        from grpo_plugins.hosts.verl.checks.machine import start_problems
        from grpo_plugins.hosts.verl.launch import prepare_launch

        launch = prepare_launch(recipe, overrides, out)
        raise_all(list(start_problems(launch.config, out)) if starting else [])
        return launch


@contextmanager
def importing_verl() -> Iterator[None]:
    """Import verl quietly, or raise GrpoError if it cannot be used."""
    if find_spec("verl") is None or find_spec("transfer_queue") is None:
        raise GrpoError("This command needs verl. Install grpo-plugins with its `verl` extra.")
    policy = os.getenv("VERL_USE_EXTERNAL_PLUGINS", "auto").lower().replace(" ", "")
    if policy != "auto" and "grpo_plugins" not in policy.split(","):
        raise GrpoError(f"VERL_USE_EXTERNAL_PLUGINS={policy} keeps verl from loading grpo_plugins.")
    # verl's import warns about every engine and accelerator that is absent.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            gc.disable()  # imports leave no garbage to speak of, so looking for it only slows them
            try:
                version = import_module("verl").__version__
            finally:
                gc.enable()
            require_allowed("verl", version)
            yield
    finally:
        logging.disable(logging.NOTSET)


def describe(launch: "Launch") -> str:
    from grpo_plugins.hosts.verl.settings import served_teachers

    config, method = launch.config, launch.method
    bound = {part.name: part.options for part in method.parts.all()}

    def show(name: str) -> str:
        options = ", ".join(f"{key}={'null' if value is None else value}" for key, value in bound.get(name, {}).items())
        options = options.replace("\n", "\\n")
        return f"{name} ({options})" if options else name if name in bound else f"{name} (verl's)"

    rows = {}
    for key in ("samplers", "shapers", "estimator", "advantage_shapers", "loss", "kl", "corrections"):
        if names := getattr(method.config, key):
            rows[key] = ", ".join(map(show, [names] if isinstance(names, str) else names))
    rows["aggregation"] = method.config.aggregation
    if method.declares("teacher"):
        served = ", ".join(served_teachers(config).values())
        rows["teacher"] = method.config.teacher.model or served or "the model itself"
    if method.rollout_weight_cap:
        rows["rollout_weight_cap"] = f"{method.rollout_weight_cap:g}"
    if dynamic := method.config.dynamic_sampling:
        rows["dynamic_sampling"] = f"on {dynamic.metric}, at most {dynamic.max_rounds} rounds"
    rows |= _sizes(launch) | {"model": config.actor_rollout_ref.model.path} | launch.findings
    lines = [f"{key:<19}{value}".replace("\n", f"\n{'':<19}") for key, value in rows.items()]
    return "\n".join([*lines, *launch.savings.lines()])


def _sizes(launch: "Launch") -> dict[str, str]:
    from grpo_plugins.hosts.verl.checks.sizes import data_parallel_ranks, rollouts_per_step
    from grpo_plugins.hosts.verl.settings import updates_per_rollout

    config, method = launch.config, launch.method
    actor, rollout, trainer = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout, config.trainer
    prompts, updates = config.data.train_batch_size, updates_per_rollout(config)
    group = f"{rollout.n * method.group_factor} responses{' on average' if method.allocator else ''}"
    rollouts, ranks = rollouts_per_step(config, method), data_parallel_ranks(config)
    drawn = f"{rollouts:,} per step"
    if dynamic := method.config.dynamic_sampling:
        drawn += f" are trained on, of at most {rollouts * dynamic.max_rounds:,} drawn"
    rows = rollouts // updates
    idle = f", so {ranks - rows} ranks would have no row" if rows < ranks else ""
    devices = "CPU rank(s)" if trainer.device == "cpu" else "GPU(s)"
    return {
        "each step": f"{prompts} prompts x {group}, {updates * actor.ppo_epochs} optimiser step(s)",
        "rollouts": drawn,
        "machine": f"{trainer.nnodes} node(s) x {trainer.n_gpus_per_node} {devices}, {actor.strategy}, {rollout.name}",
        "each update": f"{rows:,} responses over {ranks} data-parallel rank(s){idle}",
    }
