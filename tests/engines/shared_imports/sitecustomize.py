"""Python runs this as it starts. It lets vLLM's own child processes share the imports of Ray's workers."""

import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[2] / "support/startup/sitecustomize.py"))  # which this file hides

# A process that `multiprocessing` spawns, and the one in which vLLM inspects a model's class.
COSTLY = ("--multiprocessing-fork", "vllm.model_executor.models.registry")

arguments = [argument for argument in sys.orig_argv[1:] if argument not in ("-B", "-u", "-P")]
if "GRPO_PLUGINS_IMPORT_SERVER" in os.environ and any(part in COSTLY for part in arguments[:3]):
    # By its path, since importing its package would import verl.
    stand_in = Path(find_spec("grpo_plugins").origin).parent / "hosts/verl/local/shared_imports/stand_in.py"
    runpy.run_path(str(stand_in))["hand_over"]([str(Path(__file__).with_name("as_python.py")), *arguments])
