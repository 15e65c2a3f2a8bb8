"""Finds the program in a response."""

import re
import textwrap

_OPENING = re.compile(r"[^`]*+(`{3,}+)\s*+([\w+#-]*+)[^`]*+")
_PYTHON = {"", "py", "py3", "python", "python3"}


def last_code_block(text: str) -> str | None:
    """The last fenced block that is marked as Python or not marked. None if there is none, or it never closes."""
    program, fence, is_python = None, "", False
    lines: list[str] = []
    for line in text.replace("\r\n", "\n").split("\n"):
        if not fence:
            if opening := _OPENING.fullmatch(line):
                fence, is_python, lines = opening[1], opening[2].lower() in _PYTHON, []
        elif line.lstrip().startswith(fence) and not line.strip().strip("`"):
            program, fence = "\n".join(lines) if is_python else program, ""
        else:
            lines.append(line)
    return None if program is None or (fence and is_python) else textwrap.dedent(program)
