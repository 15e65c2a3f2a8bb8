"""The sandbox's first process. It runs the program on each test, and prints a line on what came of it.

The program is forked from here, so this process never reads an assertion: a checker does, in a process of its own. The
program has no handle on the checker's verdicts, or on this process's output.
"""

import __future__

import contextlib
import ctypes
import gc
import json
import os
import select
import signal
import site
import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from types import ModuleType

from . import processes
from .peers import TEST_MODULE, Peer, TestPeer

READY, PASSED, FAILED, TIMED_OUT = "ready", "passed", "failed", "timed_out"
PRINTED = "printed"
"""The program read its input and ended well. Its output follows in hexadecimal, for the host to judge."""
MOST_TIMEOUTS = 3
_PR_SET_DUMPABLE = 4
_READS, _WRITES, _ASSERTIONS, _VERDICTS = 3, 4, 5, 6
"""The numbers of a child's files."""


def main() -> None:
    with open(0, "rb", closefd=False) as given:
        job = json.load(given)
    os.dup2(job["assertions_file"], _ASSERTIONS)
    os.closerange(_ASSERTIONS + 1, job["assertions_file"] + 1)  # `processes.start` needs all files to have low numbers
    _protect_self()
    sys.set_int_max_str_digits(0)
    site.setquit()
    # Work that every fork would otherwise repeat: the compiler's start-up, and collecting what is imported.
    compile("", "", "exec")
    gc.freeze()
    print(READY, flush=True)
    timeouts = 0
    for outcome in _outcomes(job):
        print(outcome, flush=True)
        timeouts += outcome == TIMED_OUT
        if timeouts == MOST_TIMEOUTS:
            break
    os._exit(0)


def _protect_self() -> None:
    # This keeps the program from reading or tracing this process and the checker, even as the same user.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("prctl failed")
    # A namespace's first process gets no signal from within, unless it handles that signal.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])


def _outcomes(job: dict) -> Iterator[str]:
    """Yield the outcomes of the assertions, and then those of the inputs."""
    left = list(job["assertions"])
    while left:
        for verdict in _try_assertions(job, left):
            left.pop(0)
            yield verdict
    for text in job["inputs"]:
        yield _try_input(job, text)


def _try_assertions(job: dict, places: list[list[int]]) -> Iterator[str]:
    """One run of the program, up to the first assertion in which it dies or runs out of time."""
    (program_reads, checker_writes), (checker_reads, program_writes), (verdicts, said) = (os.pipe() for _ in range(3))
    files = {_READS: checker_reads, _WRITES: checker_writes, _ASSERTIONS: _ASSERTIONS, _VERDICTS: said}
    both = [
        processes.start(job, partial(_check, places), files, is_checker=True),
        processes.start(job, partial(_serve, job["source"]), {_READS: program_reads, _WRITES: program_writes}),
    ]
    for end in (program_reads, checker_writes, checker_reads, program_writes, said):
        os.close(end)
    for _ in range(len(places)):
        if not processes.in_time(lambda: select.select([verdicts], [], [], processes.TICK)[0], both, job["time_limit"]):
            yield TIMED_OUT
            break
        verdict = os.read(verdicts, 1)
        yield PASSED if verdict == b"1" else FAILED
        if not verdict:
            break
    os.close(verdicts)
    for pid in both:
        processes.end(pid)


def _try_input(job: dict, text: str) -> str:
    given, printed = os.memfd_create("input"), os.memfd_create("output")
    os.pwrite(given, text.encode(errors="replace"), 0)
    program = processes.start(job, partial(_run_as_script, job["source"]), {0: given, 1: printed})
    in_time = processes.in_time(partial(processes.has_ended, program), [program], job["time_limit"])
    if processes.end(program) == 0:
        outcome = f"{PRINTED} {os.pread(printed, os.fstat(printed).st_size, 0).hex()}"
    else:
        outcome = FAILED if in_time else TIMED_OUT
    os.close(given)
    os.close(printed)
    return outcome


def _load(source: str, name: str) -> ModuleType:
    sys.argv = ["solution.py"]
    module = sys.modules[name] = ModuleType(name)
    # Annotations are not evaluated, since a task's signature often has names that only its prompt imports.
    exec(compile(source, "solution.py", "exec", __future__.annotations.compiler_flag), vars(module))
    return module


def _run_as_script(source: str) -> None:
    _load(source, "__main__")
    # Python's own way out costs more than most tests. It is needed only to wait for threads and to call exit hooks.
    if sys.modules.keys().isdisjoint(("threading", "atexit")):
        _flush(sys.stdout)
        vars(sys.modules["__main__"]).clear()  # which closes the files that the program left open
        gc.collect()
        _flush(sys.__stdout__)
        os._exit(0)


def _flush(stream) -> None:  # type: ignore[no-untyped-def]
    if not getattr(stream, "closed", False):
        stream.flush()


def _serve(source: str) -> None:
    try:
        peer = Peer(_READS, _WRITES)
        peer.offer(_load(source, "solution"))
        peer.serve()
    finally:
        os._exit(1)


def _check(places: list[list[int]]) -> None:
    try:
        _, program = TestPeer(_READS, _WRITES).serve()
        for offset, length in places:
            passed = _holds(program, **json.loads(os.pread(_ASSERTIONS, length, offset)))
            os.write(_VERDICTS, b"1" if passed else b"0")
    finally:
        os._exit(0)


def _holds(program: object, code: str, wanted: list[str], modules: dict[str, str]) -> bool:
    names: dict[str, object] = {"__name__": TEST_MODULE}
    try:
        for name in wanted:
            with contextlib.suppress(AttributeError):
                names[name] = getattr(program, name)
        exec(code, names | {name: import_module(module) for name, module in modules.items()})
    except Exception:
        return False
    return True
