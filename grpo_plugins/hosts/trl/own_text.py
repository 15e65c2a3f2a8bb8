"""What the model itself wrote in each of TRL's completions, which may also hold a tool's or an environment's text."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trl import GRPOTrainer

from grpo_plugins.errors import ConfigError
from grpo_plugins.rewards.reasoning import answer_from_tokens
from grpo_plugins.rewards.turns import own_part


class OwnText(NamedTuple):
    text: str
    answer: str | None = None
    """The text after the reasoning, where `text` alone would not show it."""


def own_texts(completions: list, log_extra: Callable, columns: Mapping[str, Any]) -> list[OwnText]:
    """Return what the model wrote in each completion.

    TRL passes neither the tokenizer nor the templated prompts, but `log_extra` is a method of its trainer.
    """
    trainer = getattr(log_extra, "__self__", None)
    if not isinstance(trainer, GRPOTrainer) or trainer.tools:  # with tools, TRL has parsed each turn into a message
        return [OwnText(_of_the_assistant(completion)) for completion in completions]
    tokenizer, responses = trainer._tokenizer, columns["completion_ids"]
    if not trainer.rollout_func:
        rows = zip(completions, trainer._tokenize_prompts(columns["prompts"])[0], responses, strict=True)
        return [OwnText(_of_the_assistant(each), answer_from_tokens(tokenizer, *ids)) for each, *ids in rows]
    if "response_mask" not in columns:
        raise ConfigError(
            "TRL keeps a rollout_func's env_mask from the reward, which would take an environment's text for the "
            "model's. Return the mask under `response_mask` too: 1 for each token that the model sampled."
        )
    # The function may template its prompts in its own way, so their tokens are not known.
    parts = [own_part(tokenizer, [], *row) for row in zip(responses, columns["response_mask"], strict=True)]
    return [OwnText(tokenizer.decode(part.ids, skip_special_tokens=True), part.answer) for part in parts]


def _of_the_assistant(completion: Any) -> str:
    if isinstance(completion, str):
        return completion
    return "\n".join(turn.get("content") or "" for turn in completion if turn.get("role", "assistant") == "assistant")
