"""The `verl.plugins` entry point: `import verl` imports this module in every process. It only adds names."""

import logging
from importlib import import_module

import verl

from grpo_plugins.hosts.common.versions import is_allowed

try:
    for module in ("search_path", "resolvers", "drop_ins"):
        import_module(f"grpo_plugins.hosts.verl.{module}").register()
    if is_allowed("verl", verl.__version__):  # those above need only verl's public registries
        import_module("grpo_plugins.hosts.verl.local").register()
except Exception:
    # verl hides a plugin's failure at DEBUG level.
    logging.getLogger(__name__).exception("grpo-plugins could not register with verl")
    raise
