"""The `verl.plugins` entry point: `import verl` imports this module in every process. It only adds names."""

import logging

try:
    from grpo_plugins.hosts.verl import composition, drop_ins, local

    composition.register()
    local.register()
    drop_ins.register()
except Exception:
    # verl hides a plugin's failure at DEBUG level.
    logging.getLogger(__name__).exception("grpo-plugins could not register with verl")
    raise
