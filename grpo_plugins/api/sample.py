"""What a reward may know of a response, beyond its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sample:
    text: str = ""
    """The whole response, with its reasoning."""
    prompt: Sequence[Mapping[str, Any]] = ()
    """The messages that the response answers."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The data row's columns, and the keys of its `extra_info`."""
    response_ids: Sequence[int] | None = None
    """The response's tokens, where the host shows them."""

    @property
    def question(self) -> str:
        """The user's last message, or else the row's `question`."""
        asked = [message_text(message) for message in self.prompt if message.get("role") == "user"]
        question = asked[-1] if asked else self.columns.get("question")
        return question if isinstance(question, str) else ""


def message_text(message: Mapping[str, Any]) -> str:
    """Return a message's text. Its content may also be a list of parts, some of them pictures."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(part["text"] for part in content if part.get("text"))
