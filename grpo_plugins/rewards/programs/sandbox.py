"""Runs a program's tests under bubblewrap. There is no other way to run them."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from grpo_plugins.errors import ConfigError
from grpo_plugins.rewards.programs.inside import supervisor
from grpo_plugins.rewards.programs.inside.processes import MOST_SLOWDOWN
from grpo_plugins.rewards.programs.unit_tests import Assertion, Pair, UnitTest, read_tests

_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
_ENVIRONMENT = {"PYTHONPATH": "/packages", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"}
_SCRATCH_BYTES = 64 << 20
_START_SECONDS = 60
_REFUSAL = "The code reward cannot isolate responses on this machine, and runs none without."
_TRIAL = """
import decimal, os
def half(n):
    return decimal.Decimal(n) / 2
def can_fork():
    try:
        return os.fork() or os._exit(0)
    except OSError:
        return False
"""
# A trainer has about eight processes that score on each node.
_PLACES = threading.BoundedSemaphore(max(2, (os.cpu_count() or 1) // 4))


class Limits(NamedTuple):
    time_limit: float
    memory_mb: int
    processes: int
    packages: tuple[str, ...]


class SandboxFailed(RuntimeError):
    """The sandbox did not start, so no part of the program has run."""


@cache
def require_isolation(limits: Limits) -> None:
    """Raises ConfigError unless a right program passes in the sandbox, and a limit on processes holds there."""
    tests = read_tests(["assert half(1) == 0.5", "assert not can_fork()"])
    try:
        works, is_limited = run_tests(_TRIAL, tests, limits._replace(time_limit=_START_SECONDS, processes=1))
    except SandboxFailed as error:
        raise ConfigError(f"{_REFUSAL} {error} It needs Linux namespaces: give a container --privileged.") from None
    if works != supervisor.PASSED:
        raise ConfigError(
            f"A right program fails in the code reward's sandbox. Raise memory_mb={limits.memory_mb}, and see that "
            f"every user may read {sysconfig.get_path('stdlib')}."
        )
    if is_limited != supervisor.PASSED:
        raise ConfigError(f"{_REFUSAL} The kernel does not limit this user's processes.")


def run_tests(source: str, tests: Sequence[UnitTest], limits: Limits) -> list[str]:
    """The verdicts, with those on the assertions first."""
    assertions = [test for test in tests if isinstance(test, Assertion)]
    pairs = [test for test in tests if isinstance(test, Pair)]
    with _PLACES, TemporaryFile() as hidden, TemporaryFile() as job:
        # The program may come to see all of this. So it has no expected output, and only each assertion's place.
        settings = {
            "source": source,
            "inputs": [pair.input for pair in pairs],
            "assertions": [(hidden.tell(), hidden.write(json.dumps(test._asdict()).encode())) for test in assertions],
            "assertions_file": hidden.fileno(),
            "user": 2**30 + secrets.randbelow(2**30) if _is_root() else None,  # its own, so only its processes count
        }
        job.write(json.dumps(settings | limits._asdict()).encode())
        job.seek(0)
        hidden.flush()
        seconds = _START_SECONDS + len(tests) * MOST_SLOWDOWN * limits.time_limit
        with _sandbox(limits.packages, job, hidden, seconds) as lines:
            if (first := lines.readline()).strip() != supervisor.READY:
                raise SandboxFailed(f"bubblewrap said: {(first + lines.read(2000)).strip()[-300:]!r}.")
            in_order: list[UnitTest] = [*assertions, *pairs]
            return [_verdict(test, lines.readline()) for test in in_order]


def _verdict(test: UnitTest, line: str) -> str:
    outcome, _, printed = line.strip().partition(" ")
    if outcome == supervisor.PRINTED and isinstance(test, Pair) and line.endswith("\n"):
        outcome = supervisor.PASSED if test.is_met_by(bytes.fromhex(printed).decode(errors="replace")) else ""
    # If the sandbox broke off, the program may be the cause, and must not escape a low score that way.
    return outcome if outcome in (supervisor.PASSED, supervisor.TIMED_OUT) else supervisor.FAILED


@contextmanager
def _sandbox(packages: tuple[str, ...], job: IO[bytes], assertions: IO[bytes], seconds: float) -> Iterator[IO[str]]:
    """Start the sandbox, and yield the supervisor's output.

    It keeps its own time limits; `seconds` is for when it cannot.
    """
    with subprocess.Popen(
        _command(packages),
        stdin=job,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[assertions.fileno()],
        env=_ENVIRONMENT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout
        timer = threading.Timer(seconds, process.kill)
        timer.start()
        try:
            yield process.stdout
            process.wait()
        finally:
            timer.cancel()
            process.kill()


@cache
def _is_root() -> bool:
    """Whether this is the machine's own root. One that a container maps to an ordinary user counts as that user."""
    mapping = Path("/proc/self/uid_map")
    return os.geteuid() == 0 and (not mapping.exists() or mapping.read_text().split()[:2] == ["0", "0"])


@cache
def _command(packages: tuple[str, ...]) -> list[str]:
    if not (bwrap := shutil.which("bwrap")):
        raise ConfigError(
            "The code reward runs responses only under bubblewrap, which is not installed. "
            "On every node, run: apt-get install bubblewrap"
        )
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))  # not a copy in a virtual environment
    command = [bwrap, "--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
    command += [f"--unshare-{name}" for name in ("pid", "net", "ipc", "uts", "cgroup-try")]
    if _is_root():  # For the supervisor alone, which starts the others as ordinary users.
        command += [word for name in ("SETUID", "SETGID", "KILL") for word in ("--cap-add", f"CAP_{name}")]
    else:
        command.append("--unshare-user")
    command += ["--perms", "1777", "--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    command += ["--setenv", "LD_LIBRARY_PATH", str(_python_libraries())]  # Python may know them by a link's name
    command += ["--dev", "/dev", "--remount-ro", "/dev"]
    for inner, outer in _visible(python, packages).items():
        command += ["--perms", "0755", "--dir", os.path.dirname(inner), "--ro-bind", outer, inner]
    for folder in _installed_packages():
        command += ["--tmpfs", folder, "--remount-ro", folder]
    return [*command, "--remount-ro", "/", python, "-SPsB", "-c", "from inside.supervisor import main; main()"]


def _python_libraries() -> Path:
    return Path(os.path.realpath(os.__file__)).parents[1]


def _visible(python: str, packages: tuple[str, ...]) -> dict[str, str]:
    """Return what the sandbox may see, by its path there: Python, its libraries, the supervisor and `packages`."""
    paths = {path: path for path in (*_LIBRARIES, str(_python_libraries()), python) if os.path.exists(path)}
    paths["/packages/inside"] = str(Path(supervisor.__file__).parent)
    for name in packages:
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            raise ConfigError(f"The code reward's `packages` names {name}, which is not installed.") from None
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            paths[f"/packages/{top}"] = str(distribution.locate_file(top))
    return paths


def _installed_packages() -> list[str]:
    """The folders of packages among Python's libraries. They are hidden, since one may hold a benchmark's answers."""
    return [str(folder) for folder in _python_libraries().glob("python*/*-packages") if not folder.is_symlink()]
