"""What the driver and the checks need to know of verl's prompts: their lengths in tokens, and their keys."""

from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import DictConfig
from tensordict import TensorDict
from verl.utils.tokenizer import normalize_token_ids
from verl.utils.tokenizer.chat_template import apply_chat_template

from grpo_plugins.api.draws import Messages
from grpo_plugins.hosts.common.prompt_history import content_key


def prompt_tokens(config: DictConfig, tokenizer: Any, tools: Sequence[Any] = ()) -> Callable[[Messages], list[int]]:
    schemas = [tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in tools] or None
    extra = dict(config.data.get("apply_chat_template_kwargs") or {})

    def tokens(messages: Messages) -> list[int]:
        ids = apply_chat_template(
            tokenizer, messages, tokenize=True, add_generation_prompt=True, tools=schemas, **extra
        )
        return normalize_token_ids(ids)

    return tokens


def prompt_length(config: DictConfig, tokenizer: Any, tools: Sequence[Any] = ()) -> Callable[[Messages], int]:
    tokens = prompt_tokens(config, tokenizer, tools)
    return lambda messages: len(tokens(messages))


def prompt_fits(config: DictConfig, tokenizer: Any, tools: Sequence[Any] = ()) -> Callable[[Messages], bool]:
    """Return a test of whether messages are within the prompt limit.

    verl refuses or cuts a long prompt, so samplers ask before they choose a wording.
    """
    length, limit = prompt_length(config, tokenizer, tools), config.actor_rollout_ref.rollout.prompt_length
    return lambda messages: length(messages) <= limit


def prompt_keys(prompts: TensorDict) -> list[int]:
    """What a prompt's history is kept under: its messages and its answer."""
    answers = prompts["reward_model"] if "reward_model" in prompts else [None] * len(prompts)
    return [content_key(content) for content in zip(prompts["raw_prompt"], answers, strict=True)]
