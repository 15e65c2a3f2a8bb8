"""Without a recipe, verl decodes the whole response, which may hide where reasoning ends and what a tool wrote."""

import contextlib

from omegaconf import DictConfig
from verl.utils.tokenizer.chat_template import apply_chat_template

from grpo_plugins.errors import ConfigError, GrpoError
from grpo_plugins.hosts.verl.checks.data_files import find_splits
from grpo_plugins.hosts.verl.checks.model_files import load_model_files
from grpo_plugins.hosts.verl.reward_plugins import MANAGERS
from grpo_plugins.hosts.verl.settings import ROLLOUT, get
from grpo_plugins.rewards.reasoning import opens_reasoning, special_tags

LOOP_MANAGER = f"{ROLLOUT}.agent.agent_loop_manager_class"


def require_visible_reasoning(config: DictConfig) -> None:
    """Raises, with the keys to add, unless the reward can tell the model's answer from the rest of the response."""
    verls_manager = config.reward.reward_manager.source == "register"
    keys = ["reward.reward_manager.source=importlib", f"reward.reward_manager.module.path={MANAGERS}"] * verls_manager
    if loops := _agent_loops(config) - {"single_turn_agent", None}:
        cause = f"The agent loop {min(map(str, loops))} may put a tool's text in the response, so the reward would"
        cause += " take that for the model's answer"
        if not get(config, LOOP_MANAGER):
            keys.append(f"+{LOOP_MANAGER}=grpo_plugins.hosts.verl.tool_masks.Manager")
    elif keys and (hidden := _why_reasoning_is_hidden(config)):
        cause = f"{hidden}, so the reward would take reasoning for an answer"
    else:
        return
    if keys:
        raise ConfigError(f"{cause}. Add: {' '.join(keys)}")


def _agent_loops(config: DictConfig) -> set[str | None]:
    loops = {get(config, f"{ROLLOUT}.agent.default_agent_loop")}
    with contextlib.suppress(GrpoError):  # verl reports data that it cannot read
        for file in (file for split in find_splits(config, must_be_here=False) for file in split.files):
            if "agent_name" in file.schema.names:
                loops |= {row["agent_name"] for row in file.rows(["agent_name"])}
    return loops


def _why_reasoning_is_hidden(config: DictConfig) -> str | None:
    try:
        tokenizer = load_model_files(config).tokenizer
    except GrpoError:  # The model may be on the cluster's nodes alone.
        return None
    options = dict(config.data.get("apply_chat_template_kwargs") or {})
    messages = [{"role": "user", "content": "Hello."}]
    if opens_reasoning(apply_chat_template(tokenizer, messages, tokenize=False, add_generation_prompt=True, **options)):
        return "This model's chat template opens its reasoning in the prompt"
    if special_tags(tokenizer):
        return "This model's reasoning tags are special tokens, which verl does not decode"
    return None
