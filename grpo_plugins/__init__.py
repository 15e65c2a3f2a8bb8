"""GRPO variants as plugins."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from grpo_plugins.errors import ConfigError, DataError, GrpoError, PluginError

if TYPE_CHECKING:
    from grpo_plugins.draws import Draw, Prompt
    from grpo_plugins.groups import Groups
    from grpo_plugins.hooks import declare, hookimpl
    from grpo_plugins.method import Method
    from grpo_plugins.tokens import Tokens

__all__ = [
    "ConfigError",
    "DataError",
    "Draw",
    "Groups",
    "GrpoError",
    "Method",
    "PluginError",
    "Prompt",
    "Tokens",
    "declare",
    "hookimpl",
]

# Imported on first use, so that `grpo-plugins --help` does not wait for torch.
_MODULES = {
    "Draw": "draws",
    "Groups": "groups",
    "Method": "method",
    "Prompt": "draws",
    "Tokens": "tokens",
    "declare": "hooks",
    "hookimpl": "hooks",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
