"""The top-level `seed`, which stands for every seed in verl's config."""

from collections.abc import Collection, Iterator

from omegaconf import DictConfig, OmegaConf

from grpo_plugins.hosts.verl.settings import ACTOR, ROLLOUT, get

# verl adds a rank to some of them, and NumPy takes 32 bits.
MAX_SEED = 2**31 - 1
ENGINES = ("fsdp_config", "megatron", "veomni", "torchtitan")
KEYS = (
    "data.seed",
    f"{ROLLOUT}.seed",
    f"{ACTOR}.data_loader_seed",
    *(f"actor_rollout_ref.{role}.{engine}.seed" for role in ("actor", "ref") for engine in ENGINES),
    "reward.reward_model.rollout.seed",
)


def seed_problems(config: DictConfig, typed: Collection[str]) -> Iterator[str]:
    seed = get(config, "seed")
    if seed is None:
        return
    if type(seed) is not int or not 0 <= seed <= MAX_SEED:
        yield f"seed={seed} must be a whole number from 0 to {MAX_SEED}."
    for key in KEYS:
        if key in typed and get(config, key) != seed:
            yield f"seed={seed} would replace your {key}={get(config, key)}. Remove one of the two."


def apply_seed(config: DictConfig) -> None:
    """Copy `seed` into each of verl's seeds.

    A recipe cannot do this by interpolation, which would replace the user's own seeds even while `seed` is null.
    """
    if (seed := get(config, "seed")) is not None:
        for key in KEYS:
            if get(config, key.rpartition(".")[0]) is not None:  # only one engine's section exists
                OmegaConf.update(config, key, seed, force_add=True)
