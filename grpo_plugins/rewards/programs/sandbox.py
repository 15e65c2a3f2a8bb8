"""Runs a program's tests under bubblewrap. There is no other way to run them."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from grpo_plugins.errors import ConfigError
from grpo_plugins.rewards.programs.inside import supervisor
from grpo_plugins.rewards.programs.unit_tests import UnitTest, read_tests

_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
_ENVIRONMENT = {"PYTHONPATH": "/packages", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"}
_SCRATCH_BYTES = 64 << 20
_START_SECONDS = 60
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
    """Raises ConfigError unless a right program passes in the sandbox, on this machine and under these limits."""
    source, tests = "import decimal\ndef double(n): return 2 * n", read_tests(["assert double(2) == 4"])
    try:
        [verdict] = run_tests(source, tests, limits._replace(time_limit=_START_SECONDS))
    except SandboxFailed as error:
        raise ConfigError(
            f"The code reward cannot isolate responses on this machine, and runs none without. {error} "
            "It needs Linux namespaces: in a container, run with --privileged."
        ) from None
    if verdict != supervisor.PASSED:
        raise ConfigError(
            f"A right program fails in the code reward's sandbox. Raise memory_mb={limits.memory_mb}, and see that "
            f"every user may read {sysconfig.get_path('stdlib')}."
        )


def run_tests(source: str, tests: Sequence[UnitTest], limits: Limits) -> list[str]:
    """Each test's verdict."""
    user = 2**30 + secrets.randbelow(2**30) if _is_root() else None  # its own, so that only its processes count
    with _PLACES, TemporaryFile() as hidden:
        places = [
            {"input": test.input, "offset": hidden.tell(), "length": hidden.write(json.dumps(test.secret).encode())}
            for test in tests
        ]
        hidden.flush()
        job = {"source": source, "tests": places, "secrets": hidden.fileno(), "user": user, **limits._asdict()}
        try:
            ended: subprocess.CompletedProcess | subprocess.TimeoutExpired = subprocess.run(
                _command(limits.packages),
                input=json.dumps(job).encode(),
                capture_output=True,
                pass_fds=[hidden.fileno()],
                env=_ENVIRONMENT,
                timeout=_START_SECONDS + len(tests) * supervisor.MOST_SLOWDOWN * limits.time_limit,
            )
        except subprocess.TimeoutExpired as error:
            ended = error
    words = (ended.stdout or b"").decode().split()
    if words[:1] != [supervisor.READY]:
        raise SandboxFailed(f"bubblewrap said: {(ended.stderr or b'').decode(errors='replace').strip()[-300:]!r}.")
    # If the sandbox broke later, the program may be the cause, and must not escape a low score that way.
    return words[1:] + [supervisor.FAILED] * (len(tests) + 1 - len(words))


@cache
def _is_root() -> bool:
    """The machine's own root. One that a container maps to an ordinary user counts as that user."""
    mapping = Path("/proc/self/uid_map")
    return os.geteuid() == 0 and (not mapping.exists() or mapping.read_text().split()[:2] == ["0", "0"])


@cache
def _command(packages: tuple[str, ...]) -> list[str]:
    if not (bwrap := shutil.which("bwrap")):
        raise ConfigError(
            "The code reward runs responses only under bubblewrap, which is not installed. "
            "On every node, run: apt-get install bubblewrap"
        )
    python = os.path.realpath(sys.executable)
    command = [bwrap, "--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
    command += [f"--unshare-{name}" for name in ("pid", "net", "ipc", "uts", "cgroup-try")]
    if _is_root():  # The supervisor gives these up as it becomes an ordinary user.
        command += [word for name in ("SETUID", "SETGID", "KILL") for word in ("--cap-add", f"CAP_{name}")]
    else:
        command.append("--unshare-user")
    command += ["--perms", "1777", "--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    command += ["--dev", "/dev", "--remount-ro", "/dev"]
    for inner, outer in _visible(python, packages).items():
        command += ["--perms", "0755", "--dir", os.path.dirname(inner), "--ro-bind", outer, inner]
    for folder in _installed_packages():
        command += ["--tmpfs", folder, "--remount-ro", folder]
    return [*command, "--remount-ro", "/", python, "-SPsB", "-c", "from inside.supervisor import main; main()"]


def _python_libraries() -> Path:
    return Path(os.path.realpath(os.__file__)).parents[1]


def _visible(python: str, packages: tuple[str, ...]) -> dict[str, str]:
    """By their paths in the sandbox: Python, the libraries that it links to, the supervisor and `packages`."""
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
