"""Which language a text is in. py3langid's model ships in its wheel and draws no random numbers."""

import threading
from functools import cache
from typing import TYPE_CHECKING

from grpo_plugins.errors import suggest
from grpo_plugins.extras import require_extra

if TYPE_CHECKING:
    from py3langid.langid import LanguageIdentifier

_loading = threading.Lock()


def is_written_in(text: str, language: str) -> bool:
    """Whether a text is in this language. A text without letters is in none, or "..." would earn the reward."""
    return any(map(str.isalpha, text)) and _identifier().classify(text)[0] == language


def known_language(code: str) -> str:
    """The code, or a ValueError if no text could ever be identified as that language."""
    if code not in (codes := _identifier().labels):
        raise ValueError(f"unknown language code {code!r}. {suggest(code, codes)}")
    return code


def _identifier() -> "LanguageIdentifier":
    with _loading:  # A batch's first calls arrive together, and each would load its own model.
        return _load_identifier()


@cache
def _load_identifier() -> "LanguageIdentifier":
    require_extra("constraints", "py3langid")
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    # Three-letter codes are mostly close relatives, such as Nigerian Pidgin, that would claim short English texts.
    identifier.set_languages([code for code in identifier.labels if len(code) == 2])
    return identifier
