"""Times `eval` on a whole sweep beside `eval` on one of its runs. It needs Linux.

python tests/benchmarks/sweep_evaluation.py SWEEP_FOLDER OUT_FOLDER
"""

import contextlib
import ctypes
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def cost(folder, out):
    """Return the seconds on the clock and of CPU, with those of Ray's processes."""
    before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic()
    subprocess.run([sys.executable, "-m", "grpo_plugins", "eval", folder, "--out", out], check=True)
    clock = time.monotonic() - started
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    return clock, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


if __name__ == "__main__":
    sweep, out = map(Path, sys.argv[1:])
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that processes which outlive their parents count
    runs = sorted(path.parent for path in sweep.glob("*/*/run.json"))
    one, every = cost(runs[-1], out / "one"), cost(sweep, out / "sweep")
    for kind, single, whole in zip(("clock", "CPU"), one, every, strict=True):
        print(f"{kind}: one run {single:.0f} s; {len(runs)} and the base {whole:.0f} s, {whole / single:.2f} times")
