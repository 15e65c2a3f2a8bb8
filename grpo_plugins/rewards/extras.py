"""The error for a reward whose optional dependency is not installed."""

from importlib.util import find_spec

from grpo_plugins.errors import GrpoError


def require_extra(extra: str, module: str) -> None:
    if find_spec(module) is None:
        raise GrpoError(f"This reward needs {module}, from the extra `{extra}`: pip install 'grpo-plugins[{extra}]'")
