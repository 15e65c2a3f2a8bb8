"""Names the extra to install when an optional dependency is missing."""

from importlib.util import find_spec

from grpo_plugins.errors import GrpoError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise GrpoError(f"This needs {' and '.join(missing)}. Run: pip install 'grpo-plugins[{extra}]'")
