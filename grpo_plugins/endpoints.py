"""What every caller of an OpenAI-compatible endpoint needs: its key, and a reply's text."""

import os
from typing import Any, NamedTuple

from grpo_plugins.errors import ConfigError, GrpoError

DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
_FINISHED = (None, "", "stop", "eos", "eos_token", "end_turn", "stop_sequence")


class Reply(NamedTuple):
    text: str
    cut_off: bool


class RequestRefused(GrpoError):
    """The model will not take this request (too long, or filtered), but may take others."""


class Key:
    def __init__(self, variable: str | None, setting: str) -> None:
        """Read the key from the environment.

        `variable` is the user's choice, if any, and `setting` is where they made it.
        """
        self.variable = variable or DEFAULT_KEY_VARIABLE
        self._value = os.environ.get(self.variable, "").strip()
        if variable and not self._value:
            # Not echoed: people pass the key itself here by mistake.
            raise ConfigError(f"{setting} must name an environment variable that is set.")
        if not (self._value.isascii() and self._value.isprintable()):
            raise ConfigError(f"{self.variable} holds characters that cannot be part of a key.")

    def for_client(self) -> str:
        return self._value or "unset"  # The client insists on a key; most local servers take any.

    def hidden_in(self, text: str) -> str:
        """Remove the key from a text, since a server may quote it back."""
        return text.replace(self._value, "[key]") if self._value else text


def read_reply(completion: Any) -> Reply:
    """Return a completion's text. The client does not validate what a server sends, so any part may be missing."""
    if not hasattr(completion, "choices"):
        raise GrpoError("The endpoint's reply is not a chat completion. Check its address: most end in /v1.")
    choice = completion.choices[0] if isinstance(completion.choices, list) and completion.choices else None
    message: Any = getattr(choice, "message", None)
    if not hasattr(message, "content"):
        raise RequestRefused("The reply holds no message.")
    content = message.content or ""
    if isinstance(content, list):  # parts, of which some may be reasoning
        parts = [part for part in content if isinstance(part, dict) and part.get("type") == "text"]
        content = "".join(str(part.get("text") or "") for part in parts)
    if not isinstance(content, str):
        raise RequestRefused("The reply's content is not text.")
    return Reply(content, getattr(choice, "finish_reason", None) not in _FINISHED)
