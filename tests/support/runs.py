"""Runs the real commands in child processes, and watches what they do."""

import contextlib
import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from grpo_plugins.core.metrics_log import readable_records
from grpo_plugins.inspection.signs import watched

TESTS = Path(__file__).parents[1]
CLI = [sys.executable, "-m", "grpo_plugins"]
VERL = [sys.executable, "-m", "verl.trainer.main_ppo"]
RAY_DID_NOT_START = "The current node timed out during startup"
"""Ray allows its agents a fixed 15 s to start, which a slow machine can miss while another suite runs."""


def environment(*paths, **variables):
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, [*paths, TESTS, os.getenv("PYTHONPATH")]))),
        "CUDA_VISIBLE_DEVICES": "",
    } | variables


def installed_wheel(folder):
    """Builds the wheel, and returns the folder that it is installed in."""
    build = ["hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run([sys.executable, "-m", *build], cwd=TESTS.parent, check=True)
    install = ["pip", "install", "--quiet", "--no-deps", "--no-index", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", *install, *folder.glob("*.whl")], check=True)
    return folder / "site"


@dataclass
class Run:
    folder: Path
    status: int | None = None
    stdout: str = ""
    stderr: str = ""
    processes: set = field(default_factory=set)
    addresses: set = field(default_factory=set)
    """Every address that a process was seen listening on or connected to."""
    peak_memory: int = 0
    """Measured only under `watch_memory`, which slows the run."""

    def ok(self):
        log = self.folder / "out" / "verl.log"
        assert self.status == 0, self.stderr[-4000:] + (log.read_text()[-4000:] if log.exists() else "")
        return self

    def metrics(self, name="out/metrics.jsonl"):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def steps(self, name="out/metrics.jsonl"):
        return [record["data"] for record in self.metrics(name) if "actor/grad_norm" in record["data"]]

    def accuracies(self):
        records = self.metrics()
        return [v for r in records for k, v in r["data"].items() if k.startswith("val-core/") and "/acc/mean@" in k]

    def assert_on_loopback(self):
        assert self.addresses, "No address was seen at all, so the run was not watched."
        for address, process in self.addresses:
            assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback, f"{process} used {address}"

    def survivors(self):
        return [p for p in self.processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def run(command, folder, env=None, each_second=None, timeout=600, healthy=True, watch_memory=False):
    """`each_second(process, its output so far)` may act on the running command.

    No run may show a sign of going wrong, unless it is not `healthy` on purpose. If Ray itself does not start in time,
    the command gets one more try.
    """
    result = Run(folder)
    _run_once(command, result, env, each_second, timeout, watch_memory)
    if result.status and RAY_DID_NOT_START in result.stderr:
        _run_once(command, result, env, each_second, timeout, watch_memory)
    if healthy:
        logged = [str(sign) for log in folder.rglob("metrics.jsonl") for sign in watched(readable_records(log)).signs]
        assert logged + re.findall(r"WARNING at step .*", result.stdout) == []
    return result


def _run_once(command, result, env, each_second, timeout, watch_memory):
    folder, deadline = result.folder, time.monotonic() + timeout
    out, err = folder / "stdout.txt", folder / "stderr.txt"
    with out.open("w") as stdout, err.open("w") as stderr:
        process = psutil.Popen(
            command, cwd=folder, env=env or environment(), stdout=stdout, stderr=stderr, preexec_fn=_as_in_a_terminal
        )
        try:
            while process.poll() is None:
                assert time.monotonic() < deadline, f"Timed out: {command}"
                _observe(process, result, watch_memory)
                if each_second:
                    each_second(process, out.read_text())
                with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    process.wait(1)
        finally:
            if process.poll() is None:
                process.terminate()
                process.wait(30)
    result.status, result.stdout, result.stderr = process.returncode, out.read_text(), err.read_text()


def _as_in_a_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits it ignored


def _observe(root, result, watch_memory):
    names, memory = {}, 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                result.processes.add(psutil.Process(process.pid))
                names[process.pid] = process.name()
                memory += process.memory_full_info().pss if watch_memory else 0
    result.peak_memory = max(result.peak_memory, memory)
    # One call, since a call for each process reads the kernel's whole table again.
    for connection in psutil.net_connections():
        address = connection.raddr or (connection.status == psutil.CONN_LISTEN and connection.laddr)
        if address and connection.pid in names:
            result.addresses.add((address.ip, names[connection.pid]))


def train(folder, recipe, *overrides, **kwargs):
    return run([*CLI, "train", recipe, "--out", "out", *overrides], folder, **kwargs)
