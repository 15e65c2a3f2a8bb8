"""Makes a model's or a user's text safe to store and to print."""

import re

# Controls other than the tab and the newline, marks that reorder text, and halves of surrogate pairs.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Spell out whatever a terminal or a browser would act on, as in `\\x1b`."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text, since a response's answer is at its end."""
    mark = f" [... {len(text) - limit:,} characters left out ...] "
    return text if len(text) <= limit + len(mark) else text[: limit // 2] + mark + text[-(limit - limit // 2) :]
