"""The OpenRLHF flags that a recipe needs. The launch check reads the same table that `flags` prints."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from grpo_plugins.core.method import Method
from grpo_plugins.core.recipe_files import load_recipe
from grpo_plugins.core.rehearsal import rehearse
from grpo_plugins.core.sources import refuse_sources
from grpo_plugins.dotted import flatten
from grpo_plugins.errors import ConfigError, raise_all, suggest
from grpo_plugins.hosts.common.rules import group_problems, verl_only_problems

HOOKS = "grpo_plugins.hosts.openrlhf.hooks:Hooks"
AGENT = Path(__file__).with_name("agent.py")

# The sizes in a recipe file, which go by verl's names, and their values where it gives none.
GROUP_SIZE, PROMPTS = "actor_rollout_ref.rollout.n", "data.train_batch_size"
PROMPT_BUDGET, RESPONSE_BUDGET = "data.max_prompt_length", "data.max_response_length"
SIZES = {GROUP_SIZE: 8, PROMPTS: 32, PROMPT_BUDGET: 1024, RESPONSE_BUDGET: 1024}


TASKS = {
    "math": AGENT.with_name("math_reward.py"),
    "constraints": AGENT.with_name("constraint_reward.py"),
    "code": AGENT.with_name("code_reward.py"),
}
"""The rewards that need no options, and so have a ready file."""


def task_of(reward_url: str) -> str | None:
    """The task, if the reward is one of ours."""
    return next((name for name, file in TASKS.items() if file.resolve() == Path(reward_url).resolve()), None)


class Needed(NamedTuple):
    value: Any
    why: str


def needed_flags(method: Method) -> dict[str, Needed]:
    """The flags whose one right value follows from the method."""
    reference, cap = method.declares("reference"), method.rollout_weight_cap
    kl = "The KL comes from grpo.kl and its options; this flag only loads the reference model for it."
    correction = "The correction for the sampler comes from grpo.rollout_weight_cap."
    flags = {
        "train.agent_func_path": Needed(str(AGENT), "The recipe's agent runs the samplers and the reward."),
        "algo.advantage.estimator": Needed("group_norm", "It stands for grpo.estimator, and starts no critic."),
        "algo.kl.use_loss": Needed(reference, kl),
        "algo.kl.init_coef": Needed(int(reference), kl),
        "algo.dynamic_filtering_enable": Needed(bool(method.config.dynamic_sampling), "See grpo.dynamic_sampling."),
        # Only with a correction level does OpenRLHF ask vLLM for its log-probs.
        "algo.advantage.is_correction_level": Needed("token" if method.reads_sampler else "off", correction),
    }
    if cap:
        flags["algo.advantage.is_correction_mode"] = Needed("clip", correction)
        flags["algo.advantage.is_correction_threshold"] = Needed([cap], correction)
    return flags


def unsupported(method: Method) -> list[str]:
    """What the method asks for and OpenRLHF cannot do."""
    problems = [
        f"{need}, which a resumed run on OpenRLHF would lose. Use verl or TRL." for need in rehearse(method).needs
    ]
    if method.config.kl_row_share < 1:
        problems.append("grpo.kl_row_share would save nothing on OpenRLHF, which runs every row. Set it to 1.")
    problems += [
        f"{name} needs a teacher, which OpenRLHF lacks. Use verl." for name in method.parts.declaring("teacher")
    ]
    return [*verl_only_problems(method, "OpenRLHF"), *problems]


def size_problems(method: Method, prompts: int, rows_per_prompt: int) -> Iterator[str]:
    updates, factor = method.config.updates_per_rollout, method.group_factor
    group = f"--rollout.n_samples_per_prompt {rows_per_prompt}"
    if prompts < 1 or prompts % updates:
        yield f"--rollout.batch_size {prompts} must be a positive multiple of grpo.updates_per_rollout={updates}."
    if rows_per_prompt < 2:
        yield f"{group} is too few to compare. OpenRLHF needs 2 or more."
    elif rows_per_prompt % factor:
        yield f"{group} must be a multiple of {factor}: it counts the whole group, which grpo.samplers multiply."
    else:
        yield from group_problems(method, group, rows_per_prompt)


def show(flag: str, value: Any) -> list[str]:
    """The flag as words of a command line."""
    if value is None or value is False:
        return []
    if value is True:
        return [f"--{flag}"]
    values = value if isinstance(value, list | tuple) else [value]
    return [f"--{flag}", *map(str, values)]


def launch_flags(recipe: str, task: str | None = None, sizes: Mapping[str, int | None] | None = None) -> list[str]:
    """Return the flags that launch a recipe. `sizes` has keys of SIZES, and takes precedence over the recipe."""
    content = without_sources(recipe)
    try:
        size = {key: (sizes or {}).get(key) or OmegaConf.select(content, key, default=SIZES[key]) for key in SIZES}
    except OmegaConfBaseException as error:
        raise ConfigError(f"Cannot resolve the sizes in {recipe}: {error}") from None
    raise_all([f"{key}={n} must be a whole number above 0." for key, n in size.items() if type(n) is not int or n < 1])
    method = Method.from_config(content.grpo, response_budget=size[RESPONSE_BUDGET])
    rows = size[GROUP_SIZE] * method.group_factor
    raise_all([*unsupported(method), *size_problems(method, size[PROMPTS], rows)])
    flags = {
        "algo.hooks": HOOKS,
        "algo.hooks_config": Path(recipe).resolve() if Path(recipe).is_file() else recipe,
        **{flag: needed.value for flag, needed in needed_flags(method).items() if needed.value != "off"},
        "actor.entropy_coef": 0 if method.declares("entropy") else None,
        "rollout.batch_size": size[PROMPTS],
        "rollout.n_samples_per_prompt": rows,
        "train.batch_size": size[PROMPTS] * rows // method.config.updates_per_rollout,
        "rollout.max_new_tokens": size[RESPONSE_BUDGET],
        "data.max_len": size[PROMPT_BUDGET] + size[RESPONSE_BUDGET],
    }
    if task is not None:
        if task not in TASKS:
            raise ConfigError(f"Unknown task {task!r}. {suggest(task, TASKS)} Other rewards need a file of your own.")
        flags["reward.remote_url"] = TASKS[task]
        flags |= {"data.input_key": "prompt", "data.label_key": "reward_model", "data.apply_chat_template": True}
    return [word for flag, value in flags.items() for word in show(flag, value)]


def without_sources(recipe: str) -> DictConfig:
    content = load_recipe(recipe)
    refuse_sources(content, "OpenRLHF", "name data that one reward can score with --data.prompt_dataset")
    return content


def verl_only_keys(recipe: str) -> list[str]:
    """What the recipe sets for verl, and `launch_flags` does not translate."""
    plain = flatten(OmegaConf.to_container(load_recipe("grpo")))
    given = flatten(OmegaConf.to_container(without_sources(recipe)))
    changed = [key for key, value in given.items() if key not in plain or plain[key] != value]
    return [key for key in changed if key not in SIZES and not key.startswith(("grpo.", "hydra."))]
