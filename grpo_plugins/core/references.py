"""Limits on the `${...}` references in settings.

OmegaConf follows a reference anew each time that it meets it, so a few lines can stand for hours of work, and it
reports a circle only where the value is first used. Here they are measured without being resolved.
"""

import re
from collections import defaultdict
from typing import Any

from omegaconf import DictConfig, OmegaConf

from grpo_plugins.errors import ConfigError

MAX_NESTING = 8
MAX_CHAIN = 20
MAX_WORK = 5_000
"""The most work that resolving may take, in references followed. A hundred characters of text count as one."""
_BRACE = re.compile(r"\$\{|[{}]")
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*['\"]?)?([\w.\[\]-]+)['\"]?\s*[,}]")
_IN_A_KEY = re.compile(r"(?<=[{.\[])\$\{([\w.]+)\}")


def text_work(text: str) -> int:
    """The cost of parsing one value. Raises ConfigError if it nests too deeply to be parsed at all."""
    opened: list[str] = []
    for brace in _BRACE.findall(text) if "${" in text else ():
        if brace == "}":
            del opened[-1:]
        elif brace == "${" or opened:
            opened.append(brace)
        if len(opened) > MAX_NESTING:
            raise ConfigError(f"{text[:40]!r} nests ${{...}} more than {MAX_NESTING} levels deep.")
    return text.count("${") + len(text) // 100


def check_references(config: DictConfig) -> None:
    """Raises ConfigError for references that go in a circle, or that would take too long to follow."""
    references = _References(OmegaConf.to_container(config))
    work = {key: references.measure(key)[0] for key, value in references.values.items() if "${" in value}
    if sum(work.values()) > MAX_WORK:
        raise ConfigError(
            f"Cannot resolve {max(work, key=work.__getitem__)}: written out, the settings hold more than "
            f"{MAX_WORK:,} ${{...}} references."
        )


class _References:
    def __init__(self, tree: Any) -> None:
        self.values: dict[str, str] = {}
        self._sections: dict[str, list[str]] = defaultdict(list)
        self._measured: dict[str, tuple[int, int]] = {}
        self._add(tree, "")

    def _add(self, tree: Any, key: str) -> None:
        if not isinstance(tree, dict | list):
            self.values[key] = str(tree)
            return
        for name, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            self._sections[key].append(f"{key}.{name}" if key else str(name))
            self._add(branch, self._sections[key][-1])

    def measure(self, key: str, path: tuple[str, ...] = ()) -> tuple[int, int]:
        """The work of resolving a key, and the length of its longest chain. `path` is the keys that led to it."""
        if key in path:
            circle = " -> ".join([*path[path.index(key) :], key])
            raise ConfigError(f"Cannot resolve {key}: its ${{...}} references go in a circle, {circle}.")
        if key not in self._measured and len(path) <= MAX_CHAIN:
            below = [self.measure(target, (*path, key)) for target in self._targets(key)]
            work = text_work(self.values.get(key, "")) + sum(work for work, _ in below)
            self._measured[key] = work, max((length + 1 for _, length in below), default=0)
        if len(path) + self._measured.get(key, (0, 0))[1] > MAX_CHAIN:
            raise ConfigError(
                f"Cannot resolve {(*path, key)[0]}: it follows a chain of more than {MAX_CHAIN} ${{...}} references."
            )
        return self._measured[key]

    def _targets(self, key: str) -> list[str]:
        """The keys in a section, or those that a value refers to."""
        if key in self._sections:
            return self._sections[key]
        # A reference may spell part of another's key, as in ${sizes.${model}}.
        text = _IN_A_KEY.sub(lambda inner: self.values.get(inner[1], inner[0]), self.values.get(key, ""))
        targets = []
        for reference in _REFERENCE.findall(text):
            name = reference.lstrip(".")
            levels_up = len(reference) - len(name)
            section = key.split(".")[:-levels_up] if levels_up else []
            targets.append(".".join([*section, *re.findall(r"[\w-]+", name)]))
        return targets
