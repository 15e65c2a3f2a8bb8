"""Finds the box that holds a final answer."""

import re

# Without braces, as in `\boxed 5`, a box holds a number, a letter or a command, up to the next space.
_BOX_OPENING = re.compile(
    r"\\(?:boxed|fbox)(?:\s*+\{|"
    r"(?P<bare>[ ]*+(?:-?\d|\\(?!boxed|fbox)[a-z]|(?<=[ ])[A-Z]\b)(?:(?!\\[)\]]|\\boxed)[^\s$])*+))"
)
_BRACE_OR_ESCAPE = re.compile(r"[{}]|\\.")


def last_boxed(text: str) -> str | None:
    """The content of the last box, or None if there is none or it never closes."""
    opening = max(_BOX_OPENING.finditer(text), key=re.Match.start, default=None)
    if opening is None:
        return None
    if opening["bare"]:
        return opening["bare"].strip(" .,")
    start, depth = opening.end(), 1
    for token in _BRACE_OR_ESCAPE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return text[start : token.start()].strip()
    return None


def open_braces(text: str) -> int:
    """How many more braces open than close."""
    tokens = _BRACE_OR_ESCAPE.findall(text)
    return tokens.count("{") - tokens.count("}")
