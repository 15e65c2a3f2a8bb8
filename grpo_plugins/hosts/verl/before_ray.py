"""The Hydra callback that checks a run, and prepares a private Ray for it, before verl starts Ray.

Every Hydra program that imports verl calls it, so it imports a check only when the run selects something of ours.
"""

import os
import sys
from typing import Any

import verl
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from grpo_plugins.errors import GrpoError, raise_all
from grpo_plugins.hosts.common.versions import require_allowed
from grpo_plugins.hosts.verl.settings import adopt_trainer_mode


class BeforeRay(Callback):
    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        # Hydra copies the config for the job after this call, and before the next.
        if "actor_rollout_ref" in config and "grpo" in config:
            adopt_trainer_mode(config)
        if "GRPO_PLUGINS_SHARED_IMPORTS" in config.hydra.job.env_set:
            from grpo_plugins.hosts.verl.local.shared_imports import start_workers_as_stand_ins

            start_workers_as_stand_ins(config)

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        # Hydra turns any exception here into a warning and carries on, so only SystemExit stops the run.
        try:
            if _selects_this_package(config):
                _check_and_prepare(config)
            if _uses_our_reward_without_a_recipe(config):
                from grpo_plugins.hosts.verl.checks.reasoning import require_visible_reasoning
                from grpo_plugins.hosts.verl.reward_plugins import check_without_recipe

                check_without_recipe(config)
                require_visible_reasoning(config)
        except Exception as error:
            cause = error if isinstance(error, GrpoError) else f"{type(error).__name__}: {error}"
            print(f"error: {cause}", file=sys.stderr)
            raise SystemExit(2) from None


def _selects_this_package(config: DictConfig) -> bool:
    if "actor_rollout_ref" not in config or "algorithm" not in config:  # other Hydra programs import verl too
        return False
    from grpo_plugins.hosts.verl.drop_ins import chosen_drop_ins

    return "grpo" in config or _uses_local_parts(config) or bool(chosen_drop_ins(config))


def _uses_our_reward_without_a_recipe(config: DictConfig) -> bool:
    keys = ("reward.custom_reward_function.path", "custom_reward_function.path")  # verl still takes the older key
    paths = [OmegaConf.select(config, key, throw_on_resolution_failure=False) for key in keys]
    return "grpo" not in config and "pkg://grpo_plugins.rewards.scores" in paths


def _uses_local_parts(config: DictConfig) -> bool:
    rollout = OmegaConf.select(config, "actor_rollout_ref.rollout.name")
    return rollout == "transformers" or bool(os.getenv("GRPO_PLUGINS_LOCAL_RAY"))


def _check_and_prepare(config: DictConfig) -> None:
    """Check the run, and prepare its Ray. The imports come late, since they reach into verl's and Ray's internals."""
    if "grpo" in config or _uses_local_parts(config):
        require_allowed("verl", verl.__version__)
        from grpo_plugins.hosts.verl.local.platform import select_platform

        select_platform()
    from grpo_plugins.hosts.verl.checks import drop_ins, machine, nodes, typed_keys

    if "grpo" in config:
        from grpo_plugins.hosts.verl.checks.preflight import preflight

        preflight(config)
    else:
        raise_all(drop_ins.drop_in_problems(config, typed_keys.typed_keys(config)) + machine.local_problems(config))
    raise_all(machine.old_vllm_here(config))
    if os.getenv("GRPO_PLUGINS_LOCAL_RAY") and nodes.cluster_address(config) is None:
        from grpo_plugins.hosts.verl.local.network import prepare_local_ray

        prepare_local_ray(config.trainer.n_gpus_per_node, _job_variables(config))
    else:
        nodes.check_nodes(config)


def _job_variables(config: DictConfig) -> dict[str, str]:
    """Return the variables that verl gives its workers, and that Python or PyTorch read as they start."""
    variables = dict(OmegaConf.select(config, "ray_kwargs.ray_init.runtime_env.env_vars") or {})
    rollout = config.actor_rollout_ref.rollout
    return variables | {"PYTHONHASHSEED": str(rollout.seed)} if rollout.full_determinism else variables
