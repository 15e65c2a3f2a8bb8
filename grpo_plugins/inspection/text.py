"""Makes a model's or a user's text safe to store and to print."""

import re
from collections.abc import Mapping
from typing import Any

from grpo_plugins.provenance import SECRET_VARIABLE, is_secret

# Controls other than the tab and the newline, marks that reorder text, and halves of surrogate pairs.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LOGIN_IN_ADDRESS = r"(?<=://)[^/\s@:]{0,200}:[^/\s@]{1,200}(?=@)"
SHORTEST_SECRET = 8
"""The length of the shortest secret. A shorter value, such as `EMPTY`, is more likely a word of the text."""


def visible(text: str) -> str:
    """Spell out whatever a terminal or a browser would act on, as in `\\x1b`."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text, since a response's answer is at its end."""
    mark = f" [... {len(text) - limit:,} characters left out ...] "
    return text if len(text) <= limit + len(mark) else text[: limit // 2] + mark + text[-(limit - limit // 2) :]


class Secrets:
    """The keys and passwords of a run, which an error message, a tool or a judge may quote."""

    def __init__(self, variables: Mapping[str, str], settings: Mapping[str, Any]) -> None:
        """Find the secrets among the variables, and among the settings, which are by dotted key."""
        values = [value for name, value in variables.items() if SECRET_VARIABLE.fullmatch(name)]
        values += [variables.get(str(name), "") for key, name in settings.items() if key.endswith("api_key_env")]
        values += [str(value) for key, value in settings.items() if is_secret(key)]
        stripped = {value.strip() for value in values}
        self._values = sorted((value for value in stripped if len(value) >= SHORTEST_SECRET), key=len, reverse=True)

    def hidden_in(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, "[secret]")
        return re.sub(_LOGIN_IN_ADDRESS, "[secret]", text) if "://" in text else text
