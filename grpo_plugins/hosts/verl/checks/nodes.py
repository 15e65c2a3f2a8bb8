"""Asks every node of a running cluster what it has, before any model loads."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from grpo_plugins.core.config import selected_names
from grpo_plugins.core.gpu_pools import gpu_pools
from grpo_plugins.errors import ConfigError, raise_all
from grpo_plugins.hosts.verl.checks.packages import missing_module, needed_modules, vllm_version
from grpo_plugins.hosts.verl.drop_ins import chosen_drop_ins
from grpo_plugins.hosts.verl.reward_plugins import rewards_of_run
from grpo_plugins.hosts.verl.run.folder import HOST_PACKAGES, owners_of
from grpo_plugins.hosts.verl.settings import ACTOR, MODEL, ROLLOUT, get, method_of, served_teachers

ENGINE_PACKAGES = {"vllm": "vllm", "sglang": "sglang", "megatron": "megatron-core"}
KERNEL_PACKAGES = ["flash-attn", "megatron-bridge", "transformer-engine"]
"""The packages that are compared only if some node has them, since they are also installed under other names."""
ANSWER_SECONDS = 600
"""How long a node may take to answer. A job's runtime_env may have to be installed first."""


def cluster_address(config: DictConfig) -> str | None:
    """The running cluster that verl's `ray.init` will join, or None if it will start Ray on this machine alone."""
    address = get(config, "ray_kwargs.ray_init.address") or os.getenv("RAY_ADDRESS")
    if address:
        return None if address == "local" else address
    if ray.is_initialized():
        return "auto"
    from ray._private.services import find_bootstrap_address, find_gcs_addresses

    # `ray start` leaves its address in a file, which outlives the cluster.
    started = find_bootstrap_address(get(config, "ray_kwargs.ray_init._temp_dir"))
    return started if started and started in find_gcs_addresses() else None


def check_nodes(config: DictConfig) -> None:
    address = cluster_address(config)
    names = selected_names(method_of(config).config) if "grpo" in config else chosen_drop_ins(config).values()
    if address is None or not names or ray.is_initialized():
        return
    settings: Any = OmegaConf.to_container(get(config, "ray_kwargs.ray_init") or DictConfig({}), resolve=True)
    rewards = [(reward.name, reward.options) for reward in rewards_of_run(config)]
    ours = dict.fromkeys(HOST_PACKAGES, "") | owners_of({*names, *dict(rewards)})
    used = (get(config, f"{ROLLOUT}.name"), get(config, f"{ACTOR}.strategy"))
    engines = [package for name, package in ENGINE_PACKAGES.items() if name in used]
    kernels = KERNEL_PACKAGES if engines else []
    paths = _local_paths(config)
    describe = _describer(ours | dict.fromkeys(engines + kernels, ""), list(paths), needed_modules(config))
    try:
        ray.init(**settings | {"address": address, "log_to_driver": False})
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ConfigError(f"Cannot join the Ray cluster at {address}: {error}") from None
    try:
        _refuse_second_run(address)
        nodes = _ask(describe)
        reward_faults = _ask(_reward_checker(rewards)) if rewards else {}
    finally:
        ray.shutdown()
    here = describe()
    gpu_nodes = {name: facts for name, facts in nodes.items() if facts["gpus"]}
    problems: list[str] = []
    for name in sorted(filter(here.get, ours)):
        problems += _differences(name, nodes, here[name], "this machine")
    for name in engines + kernels:  # a head or login node need not have them
        usual = Counter(facts[name] for facts in gpu_nodes.values() if facts[name]).most_common(1)
        if usual:
            problems += _differences(name, gpu_nodes, usual[0][0], "the other nodes")
    problems += [*_unfit_gpu_nodes(config, gpu_nodes), *_too_few_gpus(config, gpu_nodes)]
    raise_all([*problems, *_missing_paths(paths, nodes), *_unfit_for_rewards(reward_faults)])


def _unfit_gpu_nodes(config: DictConfig, nodes: dict[str, dict]) -> Iterator[str]:
    for module in needed_modules(config):
        if lacking := [name for name, facts in nodes.items() if facts["absent_module"] == module]:
            yield missing_module(module, _listed(lacking))
    for version in dict.fromkeys(facts.get("vllm") for facts in nodes.values()):
        having = [name for name, facts in nodes.items() if facts.get("vllm") == version]
        yield from vllm_version(config, version, _listed(having))


def _too_few_gpus(config: DictConfig, nodes: dict[str, dict]) -> Iterator[str]:
    """Refuse a cluster that is too small for all the run's pools.

    verl counts for one pool at a time, and for a separate rollout only after the learner has loaded.
    """
    pools, found = gpu_pools(config), sum(facts["gpus"] for facts in nodes.values())
    if len(pools) > 1 and sum(pool.gpus for pool in pools) > found:
        needs = " and ".join(f"{pool.nodes} x {pool.gpus_per_node} for {pool.section}" for pool in pools)
        yield f"The cluster has {found:g} GPUs, and the run needs {needs}. Lower their nnodes or n_gpus_per_node."


def _refuse_second_run(address: str) -> None:
    """Refuse a cluster on which another verl run is going.

    TransferQueue has one controller for a whole cluster, and verl names its partitions alike in every run.
    """
    controller = {"name": "TransferQueueController", "namespace": "transfer_queue"}
    if controller in ray.util.list_named_actors(all_namespaces=True):
        raise ConfigError(
            f"Another verl run is using the Ray cluster at {address}, and the two would train on each other's "
            "rollouts. Wait for it to end, or give this run a cluster of its own."
        )


def _describer(packages: dict[str, str], paths: list[str], modules: list[str]) -> Callable[[], dict[str, Any]]:
    # Nested, so that Ray sends its code: a node may not have this package.
    def describe() -> dict[str, Any]:
        import hashlib
        import importlib.metadata
        import importlib.util
        import pathlib

        facts: dict[str, Any] = {"missing": [path for path in paths if not os.path.exists(os.path.expanduser(path))]}
        facts["absent_module"] = next((name for name in modules if not importlib.util.find_spec(name)), None)
        for name, module in packages.items():
            try:
                facts[name] = importlib.metadata.version(name).partition("+")[0]  # the rest names the accelerator
            except importlib.metadata.PackageNotFoundError:
                facts[name] = None
            # Two checkouts of a plugin often have one version number.
            if facts[name] and module and (spec := importlib.util.find_spec(module)):
                folders = spec.submodule_search_locations or []
                files = [file for folder in folders for file in sorted(pathlib.Path(folder).rglob("*.py"))]
                code = b"".join(file.read_bytes() for file in files or [pathlib.Path(str(spec.origin))])
                facts[name] += f" (code {hashlib.sha256(code).hexdigest()[:8]})"
        return facts

    return describe


def _reward_checker(rewards: list[tuple[str, Any]]) -> Callable[[], dict[str, Any]]:
    # Nested for the same reason. A reward worker may be placed on any node.
    def check() -> dict[str, Any]:
        try:
            from grpo_plugins.core.rewards import bind_reward

            for name, options in rewards:
                bind_reward(name, options).check()
        except Exception as error:
            return {"fault": str(error)}
        return {"fault": None}

    return check


def _unfit_for_rewards(nodes: dict[str, dict]) -> Iterator[str]:
    for fault in filter(None, dict.fromkeys(facts["fault"] for facts in nodes.values())):
        having = [name for name, facts in nodes.items() if facts["fault"] == fault]
        yield f"The reward cannot run on {_listed(having)}: {fault}"


def _ask(describe: Callable[[], dict[str, Any]]) -> dict[str, dict[str, Any]]:
    task, nodes = ray.remote(num_cpus=0, max_retries=0)(describe), {}
    for node in ray.nodes():
        # Nothing of the run is placed on a node with neither.
        if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU", "NPU"}:
            name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, id {node['NodeID'][:8]})"
            pinned = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            gpus = sum(node["Resources"].get(kind, 0) for kind in ("GPU", "NPU"))
            nodes[name] = task.options(scheduling_strategy=pinned).remote(), gpus
    ray.wait([answer for answer, _ in nodes.values()], num_returns=len(nodes), timeout=ANSWER_SECONDS)
    found = {}
    for name, (answer, gpus) in nodes.items():
        try:
            found[name] = ray.get(answer, timeout=1) | {"gpus": gpus}
        except ray.exceptions.RayError as error:
            raise ConfigError(f"The node {name} did not report its versions: {error}") from None
    return found


def _differences(package: str, nodes: dict[str, dict], expected: str, where: str) -> Iterator[str]:
    by_version = defaultdict(list)
    for name, facts in nodes.items():
        if facts[package] != expected:
            by_version[facts[package]].append(name)
    for found, names in by_version.items():
        yield f"{package} is {found or 'missing'} on {_listed(names)}, but {expected} on {where}. Make them equal."


def _local_paths(config: DictConfig) -> dict[str, str]:
    """The run's files that exist here, with the key that names each."""
    paths: dict[str, str] = {}
    models = (f"{MODEL}.path", "grpo.teacher.model", *served_teachers(config))
    for key in (*models, "data.train_files", "data.val_files", "reward.custom_reward_function.path"):
        named = get(config, key) or []
        paths |= dict.fromkeys([named] if isinstance(named, str) else map(str, named), key)
    return {path: key for path, key in paths.items() if os.path.exists(os.path.expanduser(path))}


def _missing_paths(paths: dict[str, str], nodes: dict[str, dict]) -> Iterator[str]:
    for path, key in paths.items():
        lacking = [name for name, facts in nodes.items() if path in facts["missing"]]
        # Only the trainer reads the data, and its node is not chosen yet.
        if lacking and (len(lacking) == len(nodes) or not key.startswith("data.")):
            yield f"{key}: {path} does not exist on {_listed(lacking)}. Use an absolute path on shared storage."


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return f"the {'nodes' if len(names) > 1 else 'node'} {', '.join(names[:4])}{more}"
