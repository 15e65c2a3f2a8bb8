"""Puts a hint into a stored row's prompt. The other tokens stay as the agent loop made them."""

from collections.abc import Callable
from typing import Any

from grpo_plugins.api.draws import Messages
from grpo_plugins.errors import DataError
from grpo_plugins.hosts.verl.learner.lean.prefixes import common_length

LANDMARK = 4
"""How many tokens before the hint's place identify it, together with the one after."""


def with_hint(messages: Messages, hint: str) -> Messages:
    """Return the messages with the hint at the end of the last one from the user."""
    users = [number for number, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        raise DataError("A teacher's hint goes into the last user message, and this prompt has none.")
    content = messages[users[-1]]["content"]
    content = content + hint if isinstance(content, str) else [*content, {"type": "text", "text": hint}]
    return [{**each, "content": content} if number == users[-1] else each for number, each in enumerate(messages)]


class HintedPrompts:
    """Adds hints to prompts. It templates each distinct prompt and hint once, so make one for each step."""

    def __init__(self, tokens_of: Callable[[Messages], list[int]]) -> None:
        self._tokens_of = tokens_of
        self._known: dict[str, list[int]] = {}

    def of(self, prompt: list[int], messages: Messages, hint: str) -> list[int]:
        """Return a prompt's tokens with the hint in them.

        `prompt` may hold more than the messages do, such as the tools' schemas or an episode's earlier turns.
        """
        if any(not isinstance(each["content"], str) and _has_media(each["content"]) for each in messages):
            raise DataError("A teacher's hint cannot be added to a multimodal prompt.")
        if not hint:
            return prompt
        plain, hinted = self._templated(messages), self._templated(with_hint(messages, hint))
        start = common_length(plain, hinted)
        kept = common_length(plain[start:][::-1], hinted[start:][::-1])
        lead = min(start, LANDMARK)
        landmark = plain[start - lead : len(plain) - kept + 1]
        # A few-shot prompt may end each question with the same words.
        occurrence = _places(landmark, plain).index(start - lead)
        if len(places := _places(landmark, prompt)) <= occurrence:
            raise DataError(
                "A teacher's hint goes at the end of the last user message, which is not in the prompt that was "
                "sampled from. The agent loop has built its own prompt, or data.truncation has cut it."
            )
        at, replaced = places[occurrence] + lead, len(plain) - kept - start
        return prompt[:at] + hinted[start : len(hinted) - kept] + prompt[at + replaced :]

    def _templated(self, messages: Messages) -> list[int]:
        if (key := repr(messages)) not in self._known:
            self._known[key] = self._tokens_of(messages)
        return self._known[key]


def _has_media(parts: Any) -> bool:
    return any(part["type"] != "text" for part in parts or ())


def _places(part: list[int], whole: list[int]) -> list[int]:
    return [at for at, token in enumerate(whole) if token == part[0] and whole[at : at + len(part)] == part]
