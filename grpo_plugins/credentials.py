"""Keeps keys and passwords out of a run's folder. They are known by the names of their variables and settings."""

import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

SHORTEST_SECRET = 8
"""The length of the shortest secret. A shorter value, such as `EMPTY`, is more likely a word of the text."""
_VARIABLE = re.compile(r"(.*_)?((API)?KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)", re.IGNORECASE)
_SETTING = re.compile(
    rf"(.*[._])?(api_?key|password|secret|authorization|(access|auth|api|hf)_token)|.*\.env_vars\.{_VARIABLE.pattern}",
    re.IGNORECASE,
)
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)[,}]")
_LOGIN_IN_ADDRESS = r"(?<=://)[^/\s@:]{0,200}:[^/\s@]{1,200}(?=@)"


def is_secret(option: str) -> bool:
    """Whether the name of an option, or its dotted key, says that it holds a key or a password."""
    return bool(_SETTING.fullmatch(option))


def is_reference(option: str, value: Any) -> bool:
    """Whether a setting names the variable that holds its secret."""
    return is_secret(option) and bool(_REFERENCE.search(str(value)))


def references(settings: Mapping[str, Any], variables: Mapping[str, str]) -> dict[str, str]:
    """Return each setting whose secret a variable holds, by dotted key, with `${oc.env:NAME}` in the secret's place."""
    long = {name: value for name, value in variables.items() if len(value) >= SHORTEST_SECRET}
    found = {}
    for key in filter(is_secret, settings):
        text = str(settings[key])
        # A secret may be part of its setting, as in "Bearer KEY".
        holders = [name for name in sorted(long) if _VARIABLE.fullmatch(name) and long[name] in text]
        holders += [name for name in sorted(long) if long[name] == text]
        if holders:
            name = max(holders, key=lambda name: len(long[name]))
            found[key] = text.replace(long[name], f"${{oc.env:{name}}}")
    return found


class Secrets:
    """The keys and passwords of a run, which an error message, a tool or a judge may quote."""

    def __init__(self, variables: Mapping[str, str], settings: Mapping[str, Any]) -> None:
        """Find the secrets among the variables, and among the settings, which are by dotted key."""
        given = [str(value) for key, value in settings.items() if is_secret(key)]
        names = [name for name in variables if _VARIABLE.fullmatch(name)]
        names += [str(name) for key, name in settings.items() if key.endswith("api_key_env")]
        names += [name for value in given for name in _REFERENCE.findall(value)]
        values = {value.strip() for value in (*given, *(variables.get(name, "") for name in names))}
        longest_first = sorted((value for value in values if len(value) >= SHORTEST_SECRET), key=len, reverse=True)
        self._pattern = "|".join([*map(re.escape, longest_first), _LOGIN_IN_ADDRESS])

    def hidden_in(self, text: str) -> str:
        return re.sub(self._pattern, "[secret]", text)

    def blank_in_file(self, path: Path) -> None:
        """Overwrite each secret with stars. That needs no free space, and moves nothing else in the file."""
        if not path.stat().st_size:  # an empty file cannot be mapped
            return
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            for start, end in [found.span() for found in re.finditer(os.fsencode(self._pattern), content)]:
                content[start:end] = b"*" * (end - start)
