"""Text operations that `prepare` and `rephrase` share."""

import unicodedata
from collections.abc import Iterable

_TYPOGRAPHY = str.maketrans("\u2212\u2044\u2018\u2019\u201c\u201d", "-/''\"\"")


def plain_text(text: str) -> str:
    """Return the text without a word processor's quotes, spaces and signs. Use it only for comparing."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)


def longest_first(texts: Iterable[str]) -> list[str]:
    """Strip the texts, and order them so that each is cut out before any that it contains."""
    return sorted(filter(None, map(str.strip, texts)), key=len, reverse=True)


def stretches_outside(content: str, texts: Iterable[str]) -> list[str]:
    stretches = [content]
    for text in texts:
        stretches = [part for stretch in stretches for part in stretch.split(text)]
    return [stretch.strip() for stretch in stretches if stretch.strip()]
