"""The GPUs that a run on verl books: the learner's, and those that other parts have to themselves."""

from typing import NamedTuple

from omegaconf import DictConfig


class GpuPool(NamedTuple):
    section: str
    """The part of verl's config that holds its `nnodes` and `n_gpus_per_node`."""
    nodes: int
    gpus_per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


def trainer_mode(config: DictConfig) -> str:
    """verl's name for the run's trainer, with a recipe or without."""
    return config.grpo.trainer if "grpo" in config else config.trainer.v1.trainer_mode


def gpu_pools(config: DictConfig) -> list[GpuPool]:
    return [_pool("trainer", config.trainer), *pools_beside_the_learner(config)]


def pools_beside_the_learner(config: DictConfig) -> list[GpuPool]:
    pools = []
    if trainer_mode(config) == "separate_async":
        pools.append(_pool("actor_rollout_ref.rollout", config.actor_rollout_ref.rollout))
    if config.reward.reward_model.enable_resource_pool:
        pools.append(_pool("reward.reward_model", config.reward.reward_model))
    if config.distillation.enabled:
        pools.append(_pool("distillation", config.distillation))
    return pools


def nodes_left_to_the_learner(config: DictConfig, nodes: int, gpus_per_node: int) -> int:
    """Return how many of an allocation's nodes the learner gets.

    It is at least 1, so that the check of the cluster says what is short.
    """
    free = nodes * gpus_per_node - sum(pool.gpus for pool in pools_beside_the_learner(config))
    return max(min(nodes, free // config.trainer.n_gpus_per_node), 1)


def _pool(name: str, section: DictConfig) -> GpuPool:
    return GpuPool(name, section.nnodes, section.n_gpus_per_node)
