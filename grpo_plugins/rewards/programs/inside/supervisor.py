"""The sandbox's first process. It starts a program and a checker for each test, and prints each verdict.

The program is forked from here, so this process never reads a test's assertion or expected output: only the checker
does. A verdict is the checker's exit status, and the program has no handle on the checker or on this process's output.
"""

import __future__

import builtins
import contextlib
import ctypes
import gc
import json
import math
import os
import resource
import signal
import site
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType

from .peers import TEST_MODULE, Peer, TestPeer

READY, PASSED, FAILED, TIMED_OUT = "ready", "passed", "failed", "timed_out"
MOST_TIMEOUTS = 3
MOST_SLOWDOWN = 10
"""A test may take this many times its limit by the wall clock, while the machine is busy with other work."""
FILE_BYTES = 16 << 20
_TICK = 0.1
_PASS_STATUS = 42
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE = 1, 4


def main() -> None:
    job = json.load(sys.stdin)
    _protect_self(job["user"])
    print(READY, flush=True)
    timeouts = 0
    for test in job["tests"]:
        verdict = _try_assertion(job, test) if test["input"] is None else _try_input(job, test)
        print(verdict, flush=True)
        timeouts += verdict == TIMED_OUT
        if timeouts == MOST_TIMEOUTS:
            break
    os._exit(0)


def _protect_self(user: int | None) -> None:
    if user is not None:  # The kernel does not hold root to a limit on processes.
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    libc = ctypes.CDLL(None)
    # The second keeps the program from reading or tracing this process and the checkers.
    if libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0) or libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("prctl failed")
    # A namespace's first process gets no signal from within, unless it handles that signal.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    sys.set_int_max_str_digits(0)
    site.setquit()
    gc.freeze()


def _try_assertion(job: dict, test: dict) -> str:
    to_program, to_checker = os.pipe(), os.pipe()
    checker = _start(job, partial(_check_assertion, test), {3: to_checker[0], 4: to_program[1], 5: job["secrets"]})
    program = _start(job, partial(_serve, job["source"]), {3: to_program[0], 4: to_checker[1]})
    for end in (*to_program, *to_checker):
        os.close(end)
    return _verdict(_wait([checker, program], job["time_limit"]), _PASS_STATUS)


def _try_input(job: dict, test: dict) -> str:
    given, printed = os.memfd_create("input"), os.memfd_create("output")
    os.pwrite(given, test["input"].encode(errors="replace"), 0)
    program = _start(job, partial(_load, job["source"], "__main__"), {0: given, 1: printed})
    if (verdict := _verdict(_wait([program], job["time_limit"]), 0)) == PASSED:
        checker = _start(job, partial(_check_output, test), {3: printed, 5: job["secrets"]})
        verdict = _verdict(_wait([checker], job["time_limit"]), _PASS_STATUS)
    os.close(given)
    os.close(printed)
    return verdict


def _verdict(status: int | None, wanted: int) -> str:
    return TIMED_OUT if status is None else PASSED if status == wanted else FAILED


def _start(job: dict, work: Callable[[], object], files: dict[int, int]) -> int:
    """Forks a process under the limits. It has only `files`, each under the number that is its key."""
    if pid := os.fork():
        return pid
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    files = dict.fromkeys((0, 1, 2), os.open(os.devnull, os.O_RDWR)) | files
    spare = max(*files, *files.values()) + 1
    for number, file in files.items():
        os.dup2(file, spare + number)
    os.closerange(0, spare)
    for number in files:
        os.dup2(spare + number, number)
    os.closerange(spare, 2 * spare)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    for kind, most in (
        (resource.RLIMIT_AS, job["memory_mb"] << 20),
        (resource.RLIMIT_NPROC, job["processes"] + 2),  # this process and the checker count too
        (resource.RLIMIT_FSIZE, FILE_BYTES),
        (resource.RLIMIT_NOFILE, 64),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (most, most))
    work()
    sys.exit(0)  # as a script ends: it waits for its threads, and its output is flushed


def _wait(processes: list[int], limit: float) -> int | None:
    """The first process's exit status, or None if time ran out. Ends all of them, and what they started.

    The time is their CPU time, plus the stretches in which they used none. So other load on the machine costs nothing.
    """
    start = last_tick = time.monotonic()
    status, used, asleep = None, 0.0, 0.0
    while used + asleep <= limit and last_tick - start <= MOST_SLOWDOWN * limit:
        if ended := os.waitid(os.P_PID, processes[0], os.WEXITED | os.WNOHANG | os.WNOWAIT):
            status = ended.si_status if ended.si_code == os.CLD_EXITED else -1
            break
        signal.sigtimedwait([signal.SIGCHLD], _TICK)
        if (now := time.monotonic()) - last_tick >= _TICK:
            before, used = used, sum(map(_cpu_seconds, processes))
            asleep += now - last_tick if used == before else 0
            last_tick = now
    for pid in processes:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.killpg(pid, signal.SIGKILL)
            while True:
                os.waitpid(-pid, 0)
    return status


def _cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # Linux's id for a process's CPU clock


def _load(source: str, name: str) -> ModuleType:
    sys.argv = ["solution.py"]
    module = sys.modules[name] = ModuleType(name)
    # Annotations are not evaluated, since a task's signature often has names that only its prompt imports.
    exec(compile(source, "solution.py", "exec", __future__.annotations.compiler_flag), vars(module))
    return module


def _serve(source: str) -> None:
    peer = Peer(3, 4)
    peer.offer(_load(source, "solution"))
    peer.serve()


def _secret(test: dict) -> dict:
    secret = json.loads(os.pread(5, test["length"], test["offset"]))
    os.close(5)
    return secret


def _check_assertion(test: dict) -> None:
    status = 1
    try:
        secret, names = _secret(test), {"__name__": TEST_MODULE, "__builtins__": builtins}
        _, program = TestPeer(3, 4).serve()
        for name in secret["wanted"]:
            with contextlib.suppress(AttributeError):
                names[name] = getattr(program, name)
        for name, module in secret["modules"].items():
            names[name] = import_module(module)
        exec(secret["code"], names)
        status = _PASS_STATUS
    finally:
        os._exit(status)


def _check_output(test: dict) -> None:
    status = 1
    try:
        printed = os.pread(3, os.fstat(3).st_size, 0).decode(errors="replace")
        if same_output(printed, _secret(test)["output"]):
            status = _PASS_STATUS
    finally:
        os._exit(status)


def same_output(printed: str, expected: str) -> bool:
    """Whether the lines have the same words. Empty lines do not count, and a decimal may be off by a millionth."""
    ours, theirs = ([words for line in text.splitlines() if (words := line.split())] for text in (printed, expected))
    return ours == theirs or (
        list(map(len, ours)) == list(map(len, theirs))
        and all(all(map(_same_word, *lines)) for lines in zip(ours, theirs, strict=True))
    )


def _same_word(printed: str, expected: str) -> bool:
    try:
        return printed == expected or (
            "." in expected and math.isclose(float(printed), float(expected), rel_tol=1e-6, abs_tol=1e-6)
        )
    except ValueError:
        return False
