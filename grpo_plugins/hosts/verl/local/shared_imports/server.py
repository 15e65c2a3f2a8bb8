"""server.py SOCKET MODULE...: imports the modules once, and forks for each process that `stand_in.py` hands over."""

import atexit
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

MOST_FILES = 200


def serve(listener: socket.socket, modules: list[str]) -> None:
    """Fork for each worker that is handed over. This returns only in a fork, once its script has run."""
    gc.disable()  # imports leave no garbage to speak of, so looking for it only slows them
    # These load while Ray starts.
    import numpy
    import torch._dynamo

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    set_by_imports = None
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        _, files, _, _ = socket.recv_fds(connection, 1, MOST_FILES)
        line = connection.makefile().readline()
        if line.endswith("\n"):  # otherwise Ray has ended that worker already
            request = json.loads(line)
            if set_by_imports is None:
                set_by_imports = import_as_a_worker(request, modules)
            if os.fork() == 0:
                listener.close()
                fork_and_watch(connection, files)
                take_over_files(files, request["files"])
                take_over_settings(request, set_by_imports)
                numpy.random.seed()  # or all forks would draw the same numbers
                torch.seed()
                gc.enable()
                atexit.register(gc.unfreeze)  # or Triton would report its objects as leaked
                runpy.run_path(sys.argv[0], run_name="__main__")
                return
        connection.close()
        for file in files:
            os.close(file)
    os._exit(0)  # unloading the modules would take seconds


def import_as_a_worker(request: dict[str, Any], modules: list[str]) -> dict[str, str]:
    """Import the modules under the first worker's variables, which they read on import.

    Return the variables that they have set.
    """
    take_over_settings(request, {})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an import may wait for a program of its own
    for module in modules:
        importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # or each fork's collector would touch, and so copy, all of this memory
    return dict(os.environ.items() - request["environment"].items())


def fork_and_watch(connection: socket.socket, files: list[int]) -> None:
    """Fork, and return in the new process.

    The old one reports its end to the stand-in, or kills it if the stand-in dies.
    """
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    worker = os.fork()
    if worker == 0:
        connection.close()
        os.setpgid(0, 0)  # Ray may signal a worker's whole group
        return

    def kill_with_the_stand_in() -> None:
        connection.recv(1)
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)

    try:
        for file in files:
            os.close(file)
        threading.Thread(target=kill_with_the_stand_in, daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        connection.send(bytes([status % 256]))
    finally:
        os._exit(0)


def take_over_files(received: list[int], numbers: list[int]) -> None:
    # First out of the way, since one file may have arrived under the number that another needs.
    parked = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(parked, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)


def take_over_settings(request: dict[str, Any], set_by_imports: dict[str, str]) -> None:
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"] | set_by_imports)
    sys.path[:], sys.argv = request["path"], request["arguments"]


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
