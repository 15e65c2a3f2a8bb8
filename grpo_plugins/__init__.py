"""GRPO variants as plugins."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from grpo_plugins.errors import ConfigError, DataError, GrpoError, PluginError

if TYPE_CHECKING:
    from grpo_plugins.api.candidates import Candidates
    from grpo_plugins.api.draws import Draw, Messages, Prompt
    from grpo_plugins.api.groups import TIE_SPREAD, Groups
    from grpo_plugins.api.hooks import hookimpl
    from grpo_plugins.api.options import Count, Fraction, NonNegative, Number, Positive
    from grpo_plugins.api.pool import Pool
    from grpo_plugins.api.sample import Sample
    from grpo_plugins.api.tokens import Tokens, bounded_exp
    from grpo_plugins.api.traits import declare
    from grpo_plugins.core.method import Method

__all__ = [
    "TIE_SPREAD",
    "Candidates",
    "ConfigError",
    "Count",
    "DataError",
    "Draw",
    "Fraction",
    "Groups",
    "GrpoError",
    "Messages",
    "Method",
    "NonNegative",
    "Number",
    "PluginError",
    "Pool",
    "Positive",
    "Prompt",
    "Sample",
    "Tokens",
    "bounded_exp",
    "declare",
    "hookimpl",
]

# Imported on first use, so that `grpo-plugins --help` does not wait for torch. The lightest come first.
_MODULES = (
    "api.hooks",
    "api.traits",
    "api.options",
    "api.sample",
    "api.draws",
    "api.groups",
    "api.tokens",
    "api.pool",
    "api.candidates",
    "core.method",
)


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if hasattr(found := import_module(f"{__name__}.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
