"""Keeps a local run on this machine: loopback only, with no metadata or usage-stats request."""

import atexit
import json
import os
import secrets
import shutil
import site
import tempfile
from pathlib import Path

import psutil
from ray._private import ray_constants
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
from ray._private.utils import get_num_cpus

from grpo_plugins.hosts.verl.local import shared_imports

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for using 127.0.0.1 as the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # `datasets` reports even the loading of a local file
}


def prepare_local_ray(ranks: int, job_variables: dict[str, str] | None = None) -> None:
    """Set up a private Ray.

    Call it in the process that is about to run `ray.init` with a `cpu` or `gpu` machine's settings.
    """
    os.environ.update(ENVIRONMENT)
    if os.getenv("VERL_PLATFORM") == "cpu":
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would refuse more logical GPUs than it lists
        cores = min(psutil.cpu_count(logical=False) or 1, int(get_num_cpus()))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // ranks, 1)))  # Ray would give each worker one
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the switch on import

    scratch = Path(tempfile.mkdtemp(prefix="grpo-plugins-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    # Ranks meet through a file, since torch's TCP store listens on every interface.
    os.environ["DIST_INIT_METHOD"] = (scratch / "ranks").as_uri()
    shared_imports.start_server(scratch, job_variables or {})

    # Even with usage stats off, Ray queries the clouds' metadata addresses unless this file is in its home folder.
    # Its own processes get a scratch home, and the job's environment gives the workers the real one back.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("GRPO_PLUGINS_HOME", str(Path.home()))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    job = {"runtime_env": {"env_vars": {"HOME": os.environ["GRPO_PLUGINS_HOME"]}}}
    os.environ.update({"HOME": str(scratch), RAY_JOB_CONFIG_JSON_ENV_VAR: json.dumps(job)})
    # Ray also looks for its access token in the home folder, and all its processes must find the same one.
    (scratch / "token").write_text(secrets.token_hex(32))
    os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(scratch / "token"))
