"""How a refusal tells the user what to do. What stands in backticks works when pasted at the end of their command."""

import functools
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from grpo_plugins.hosts.verl.settings import get


def paste(config: DictConfig, settings: Mapping[str, Any]) -> str:
    words = []
    for key, value in settings.items():
        is_new = OmegaConf.select(config, key, default=...) is ...
        words.append(shlex.quote(f"{'++' if is_new else ''}{key}={written(value)}"))
    return f"`{' '.join(words)}`"


def written(value: Any) -> str:
    """A value as it is typed on Hydra's command line."""
    if isinstance(value, list) or OmegaConf.is_list(value):
        return f"[{','.join(map(written, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def skippable(check: Callable[..., Iterable[str]]) -> Callable[..., list[str]]:
    """Let `skip_checks` turn a check off.

    It is for rules read from an engine's source, which another release may change.
    """
    key = f"skip_checks.{check.__name__}"

    @functools.wraps(check)
    def unless_skipped(config: DictConfig, *arguments: Any) -> list[str]:
        problems = () if get(config, key) else check(config, *arguments)
        return [f"{problem} If your version differs in this, add {paste(config, {key: True})}." for problem in problems]

    return unless_skipped
