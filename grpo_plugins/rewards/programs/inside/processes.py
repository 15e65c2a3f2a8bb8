"""Starts, times and ends the sandbox's processes."""

import contextlib
import os
import resource
import signal
import sys
import time
from collections.abc import Callable

MOST_SLOWDOWN = 10
"""How many times its limit a test may take by the wall clock, while the machine is busy with other work."""
TICK = 0.1
_FILES, _FILE_BYTES = 64, 16 << 20


def start(job: dict, work: Callable[[], object], files: dict[int, int], is_checker: bool = False) -> int:
    """Forks a process under the job's limits. It has only `files`, each under the number that is its key."""
    if pid := os.fork():
        return pid
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    files = dict.fromkeys((0, 1, 2), os.open(os.devnull, os.O_RDWR)) | files
    spare = _FILES  # above any file that the supervisor has
    for number, file in files.items():
        os.dup2(file, spare + number)
    os.closerange(0, spare)
    for number in files:
        os.dup2(spare + number, number)
    os.closerange(spare, spare + _FILES)
    if job["user"] is None:
        most_processes = job["processes"] + 2  # the supervisor and the checker are the same user, and count too
    else:  # The kernel does not hold root to a limit on processes.
        most_processes, user = job["processes"], job["user"] + is_checker
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for kind, most in (
        (resource.RLIMIT_AS, job["memory_mb"] << 20),
        (resource.RLIMIT_NPROC, most_processes),
        (resource.RLIMIT_FSIZE, _FILE_BYTES),
        (resource.RLIMIT_NOFILE, _FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (most, most))
    work()
    sys.exit(0)


def in_time(is_done: Callable[[], object], processes: list[int], limit: float) -> bool:
    """Whether `is_done`, which waits up to a tick, came true within the limit.

    The time is the processes' CPU time, and the ticks in which they used none. So other load on the machine is free.
    """
    began = last_tick = time.monotonic()
    at_first = used = _cpu_seconds(processes)
    asleep = 0.0
    while used - at_first + asleep <= limit and last_tick - began <= MOST_SLOWDOWN * limit:
        if is_done():
            return True
        if (now := time.monotonic()) - last_tick >= TICK:
            before, used = used, _cpu_seconds(processes)
            asleep += TICK if used == before else 0
            last_tick = now
    return False


def _cpu_seconds(processes: list[int]) -> float:
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in processes)  # Linux's id for a process's CPU clock


def has_ended(pid: int) -> bool:
    signal.sigtimedwait([signal.SIGCHLD], TICK)
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def end(pid: int) -> int:
    """Ends the process and its group, and returns its status. One that left the group ends with the sandbox."""
    os.kill(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.killpg(pid, signal.SIGKILL)
        while True:
            os.waitpid(-pid, 0)
    return status
