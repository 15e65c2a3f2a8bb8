"""How a row's question reaches a reward, through `extra_info`."""

from collections.abc import Mapping
from typing import Any

MESSAGE_KEY = "user_message"


def with_user_message(extra_info: Any, prompt: Any) -> Any:
    """`extra_info` with what the user last asked. A prompt is a text or a list of messages."""
    if not isinstance(extra_info, Mapping | None) or not (message := _last_user_message(prompt)):
        return extra_info
    return {**(extra_info or {}), MESSAGE_KEY: message}


def question_of(extra_info: Any) -> str:
    """The user's message, which has the options and constraints too; else the row's own question; else nothing."""
    texts = [extra_info.get(key) for key in (MESSAGE_KEY, "question")] if isinstance(extra_info, Mapping) else []
    return next((text for text in texts if isinstance(text, str) and text), "")


def _last_user_message(prompt: Any) -> str:
    if prompt is None or isinstance(prompt, str):
        return prompt or ""
    contents = [message.get("content") for message in prompt if message.get("role") == "user"]
    content = contents[-1] if contents else None
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(part.get("text") or "" for part in content)  # beside pictures
