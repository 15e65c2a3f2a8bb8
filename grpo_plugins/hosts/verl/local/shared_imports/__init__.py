"""Lets a private Ray's workers on a CPU share one import of PyTorch and verl.

A run starts eight workers, and importing those libraries in each takes longer than a small run's training. So Ray
starts `stand_in.py` in place of Python, which hands the worker over to a fork of `server.py`. That has imported them
once. Not for GPUs: a process cannot be forked once it has touched CUDA.
"""

import atexit
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

from omegaconf import DictConfig

MODULES_VARIABLE = "GRPO_PLUGINS_SHARED_IMPORTS"
"""The modules to share, separated by spaces. Empty, and each worker starts by itself."""
ADDRESS_VARIABLE = "GRPO_PLUGINS_IMPORT_SERVER"
HERE = Path(__file__).parent


def start_workers_as_stand_ins(config: DictConfig) -> None:
    """Have Ray start its workers through `stand_in.py`, unless the user set `py_executable`.

    `config` must still have its `hydra` section.
    """
    ray_init = config.ray_kwargs.ray_init
    if config.hydra.job.env_set.get(MODULES_VARIABLE) and ray_init.get("address") == "local":
        stand_in = shlex.join([sys.executable, "-P", str(HERE / "stand_in.py")])
        ray_init.runtime_env.py_executable = ray_init.runtime_env.py_executable or stand_in


def start_server(scratch: Path, job_variables: dict[str, str]) -> None:
    """Start the server that imports the modules. `scratch` is a folder that only this user can enter."""
    if not (modules := os.getenv(MODULES_VARIABLE, "").split()):
        return
    os.environ[ADDRESS_VARIABLE] = address = str(scratch / "imports")
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-P", str(HERE / "server.py"), str(listener.fileno()), *modules]
        # If this process is killed, the server sees its input close.
        server = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            process_group=0,
            env=os.environ | job_variables,
        )
    atexit.register(server.kill)
