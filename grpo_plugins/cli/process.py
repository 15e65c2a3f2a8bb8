"""Runs verl as a child process that leaves nothing behind, and finds the cause when it fails."""

import contextlib
import fcntl
import os
import re
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import psutil
import typer

from grpo_plugins.credentials import Secrets
from grpo_plugins.errors import GrpoError, RunFailed

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
MARKER = "GRPO_PLUGINS_RUN_ID"
EXCEPTION = re.compile(r"^(?P<type>[\w.]*(?:Error|Exception)(?:\(\w+\))?|error)(?:: |$)", re.MULTILINE)


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.signal = number


def _interrupt(number: int, _frame: Any) -> None:
    raise Interrupted(number)


@contextlib.contextmanager
def writing_to(out: Path) -> Iterator[None]:
    """Turns a refusal by the file system into a message."""
    try:
        yield
    except OSError as error:
        raise GrpoError(f"Cannot write to {error.filename or out}: {error.strerror or error}.") from None


@contextlib.contextmanager
def locked_log(out: Path) -> Iterator[IO[bytes]]:
    """The folder's verl.log, which only one command holds at a time."""
    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        log = (out / "verl.log").open("ab")
    with log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GrpoError(f"Another run is using {out}.") from None
        yield log


def run_to_the_end(
    command: Sequence[str],
    log: IO[bytes],
    secrets: Secrets,
    progress: Any,
    if_stopped: str,
    stop_file: Path | None = None,
) -> None:
    """Run verl's command, and raise RunFailed if it fails.

    verl prints its whole config, so the `secrets` are taken out of the log when it ends.

    `progress` is a context manager, whose `refresh` is called while verl runs.

    Once a step has finished, the first signal only creates `stop_file`, which asks the run to save before it ends.
    """
    print(f"Starting verl. Its output goes to {log.name}", flush=True)
    log_start = log.tell()
    try:
        with progress, supervised(command, log) as process:
            try:
                _follow(process, progress)
            except Interrupted:
                if stop_file:
                    _save_and_end(process, stop_file, progress, Path(log.name), log_start)
                raise
    except Interrupted as stop:
        print(f"Stopped. {if_stopped}")
        raise typer.Exit(128 + stop.signal) from None
    finally:
        secrets.blank_in_file(Path(log.name))
    if process.returncode:
        cause, ours = failure_cause(Path(log.name), log_start, process.returncode)
        raise RunFailed(f"{cause}\nverl's full output: {log.name}", status=2 if ours else 1)


def _follow(process: subprocess.Popen, progress: Any) -> None:
    while process.poll() is None:
        time.sleep(0.25)
        progress.refresh()


def _save_and_end(process: subprocess.Popen, stop_file: Path, progress: Any, log: Path, start: int) -> None:
    from grpo_plugins.hosts.verl.run.signs import NOT_SAVED, UNSAVED_STEP

    if not progress.has_trained and UNSAVED_STEP not in _end_of(log, start):
        return
    stop_file.touch()
    try:
        _tell("\nSaving the finished steps. Press Ctrl-C again to stop at once.")
        process.wait()
    finally:
        stop_file.unlink(missing_ok=True)
    cause, _ = last_error(log, start, otherwise="")
    if NOT_SAVED in cause:
        _tell(cause[cause.index(NOT_SAVED) :])
    elif process.returncode < 0:
        _tell(f"verl was ended by {signal.Signals(-process.returncode).name}, and may not have saved them.")


def _tell(line: str) -> None:
    with contextlib.suppress(OSError):  # the signal may be that the terminal has gone
        print(line, flush=True)


@contextlib.contextmanager
def supervised(command: Sequence[str], log: IO[bytes]) -> Iterator[subprocess.Popen]:
    """Start the command. When the block is left, by any route, every process that it started is gone."""
    run_id = uuid.uuid4().hex
    environment = {**os.environ, MARKER: run_id, "PYTHONUNBUFFERED": "1", "RAY_COLOR_PREFIX": "0"}
    environment["SPT_NOENV"] = "1"  # Ray's process titles would otherwise overwrite the marker
    # A signal that is already ignored, as under nohup, stays so.
    handlers = {n: signal.signal(n, _interrupt) for n in STOP_SIGNALS if signal.getsignal(n) != signal.SIG_IGN}
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
    )
    try:
        yield process
    finally:
        for number in handlers:
            signal.signal(number, signal.SIG_IGN)
        if process.poll() is None:
            process.send_signal(signal.SIGINT)  # lets Ray shut down and remove its shared memory
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
        process.kill()
        process.wait()
        _end_marked(run_id)
    # Not reached after an interruption: the command is about to exit, and a second Ctrl-C should not disturb that.
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _end_marked(run_id: str) -> None:
    """Kill the processes that carry this run's id.

    Ray's processes leave their parent's group and may outlive it, but they inherit its environment.
    """
    marked = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(MARKER) == run_id]
    for process in marked:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(marked, timeout=3)


def _write_refusal(folder: Path) -> str | None:
    """Return why the folder cannot be written to, if it cannot.

    Only a real write shows a quota, which the disk's free space does not.
    """
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(1 << 20))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        return error.strerror
    return None


def failure_cause(log: Path, start: int, status: int) -> tuple[str, bool]:
    """The last exception in the log, and whether it is one of our messages about bad input."""
    if refusal := _write_refusal(log.parent):  # then the log is cut off too
        return f"Cannot write to {log.parent}: {refusal}. Free some space, and run the same command to resume.", True
    if status < 0:
        hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
        return f"verl was ended by {signal.Signals(-status).name}.{hint}", False
    return last_error(log, start, otherwise=f"verl exited with status {status}:")


def _end_of(log: Path, start: int) -> str:
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - (1 << 20)))
        return re.sub(r"\x1b\[[0-9;]*m", "", file.read().decode(errors="replace"))


def last_error(log: Path, start: int, otherwise: str) -> tuple[str, bool]:
    """Return the log's last exception, and whether it is ours.

    If there is none, return `otherwise` and the last lines.
    """
    text = _end_of(log, start)
    found = list(EXCEPTION.finditer(text))
    if not found:
        return "\n".join([otherwise, *text.splitlines()[-5:]]), False
    last = found[-1]
    ours = last["type"] == "error" or last["type"].startswith("grpo_plugins.")
    paragraph = text[last.end() if ours else last.start() :].split("\n\n")[0]
    # Lines that start with "(" are other workers' output.
    return "\n".join([line for line in paragraph.splitlines() if not line.startswith("(")][:12]), ours
