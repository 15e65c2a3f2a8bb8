"""Counts over-long prompts without tokenising those that are sure to fit."""

import heapq
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.tools.schemas import OpenAIFunctionToolSchema
from verl.tools.tool_registry import load_function_tools_from_path

from grpo_plugins.api.draws import Messages
from grpo_plugins.errors import DataError
from grpo_plugins.hosts.verl.settings import ROLLOUT, get

SAMPLE_PROMPTS, SAMPLE_BYTES = 2000, 1_500_000
"""The most prompts and bytes that a quick review tokenises of one split: about two seconds' work."""


def declared_tools(config: DictConfig) -> list[Any]:
    """The tools whose schemas verl's tool loop puts in each prompt. None is built, since that may start a service."""
    listed = get(config, f"{ROLLOUT}.multi_turn.tool_config_path") or ""
    functions = get(config, f"{ROLLOUT}.multi_turn.function_tool_path") or ""
    tools: list[Any] = []
    if os.path.isfile(listed):
        entries: Any = OmegaConf.to_container(OmegaConf.load(listed).tools, resolve=True)
        schemas = [OpenAIFunctionToolSchema(**entry["tool_schema"]) for entry in entries if entry.get("tool_schema")]
        tools += [SimpleNamespace(tool_schema=schema) for schema in schemas]
    if os.path.isfile(functions):
        tools += load_function_tools_from_path(functions)
    return tools


@dataclass
class LongPrompts:
    count: int = 0
    longest: int = 0
    where: str = ""
    """The file and row of the longest prompt."""
    unmeasured: int = 0
    """Prompts that may be too long, and that the sample left out."""


def find_long_prompts(
    prompts: Iterable[tuple[str, int, Any]], length: Callable[[Messages], int], limit: int, sample: bool
) -> LongPrompts:
    """Count the prompts over `limit`, each given with its file and row.

    With `sample`, only those with the most bytes are measured.
    """
    found = LongPrompts()

    def measured(path: str, number: int, messages: Messages) -> int:
        try:
            return length(messages)
        except Exception as error:  # a template may raise anything
            raise DataError(f"{path}, row {number}: the chat template fails on this prompt: {error}") from None

    def doubtful() -> Iterator[tuple[int, str, int, Messages]]:
        frames: dict[tuple, int] = {}
        for path, number, messages in prompts:
            try:
                roles = tuple(message["role"] for message in messages)
                texts = [value for message in messages for value in message.values() if value is not None]
                complete = roles and all(m["content"] is not None or m.get("tool_calls") for m in messages)
            except (TypeError, KeyError):
                complete = False
            if not complete:
                raise DataError(
                    f"{path}, row {number}: a prompt must be a list of messages with a role and content, "
                    f"not {messages!r:.80}. `grpo-plugins prepare` makes such files."
                )
            if any(isinstance(message["content"], list) for message in messages):
                continue  # multimodal: verl never cuts these
            if roles not in frames:
                frames[roles] = measured(path, number, [message | {"content": "x"} for message in messages])
            # No token is shorter than a byte. The roles' bytes cover the space that a tokenizer may put in front.
            if (size := sum(len(str(text).encode()) for text in texts)) + frames[roles] > limit:
                found.unmeasured += 1
                yield size, path, number, messages

    spent = 0
    for size, path, number, messages in (
        heapq.nlargest(SAMPLE_PROMPTS, doubtful(), lambda d: d[0]) if sample else doubtful()
    ):
        if sample and spent > SAMPLE_BYTES:
            break
        spent += size
        found.unmeasured -= 1
        if (tokens := measured(path, number, messages)) > limit:
            found.count += 1
            if tokens > found.longest:
                found.longest, found.where = tokens, f"{path}, row {number}"
    return found
