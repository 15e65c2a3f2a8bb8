"""Child processes that compare answers: a thread cannot be stopped in the middle of 9^9^9^9, but a process can.

These are plain subprocesses. `multiprocessing` would either fork a trainer full of threads or import its main
module, and torch with it, in each child; and it refuses to start children from a daemonic process.
"""

import os
import signal
import subprocess
import sys
from collections import deque
from multiprocessing.connection import Pipe
from threading import Semaphore
from weakref import WeakSet

from grpo_plugins.errors import GrpoError

# A comparison takes milliseconds, so the spare workers only serve while others run into the time limit.
MAX_WORKERS = 4


class _Worker:
    def __init__(self) -> None:
        self._connection, childs_end = Pipe()
        with childs_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "grpo_plugins.rewards.math_worker", str(childs_end.fileno())],
                stdin=subprocess.PIPE,  # Never written to: the child ends when it closes.
                pass_fds=[childs_end.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # Ctrl-C is for the parent alone.
            )
        self.started = False

    def ask(self, boxed: str, reference: str, question: str, time_limit: float) -> bool:
        """The verdict; raises EOFError or OSError if the process dies first."""
        if not self.started:
            self.started = self._connection.recv()
        self._connection.send((boxed, reference, question, time_limit))
        return self._connection.recv()

    def disconnect(self) -> None:
        self._connection.close()
        assert self._process.stdin is not None
        self._process.stdin.close()

    def stop(self) -> int:
        """End the process if it still runs, and return its exit status."""
        self._process.kill()
        self.disconnect()
        return self._process.wait()


class _Pool:
    def __init__(self) -> None:
        self._slots = Semaphore(MAX_WORKERS)
        self._idle: deque[_Worker] = deque()
        self._workers: WeakSet[_Worker] = WeakSet()

    def compare(self, boxed: str, reference: str, question: str, time_limit: float) -> bool:
        with self._slots:
            # Only the time limit says something about the answer. Any other death earns a fresh worker.
            for take_worker in (self._idle_or_new_worker, self._new_worker):
                worker = take_worker()
                try:
                    verdict = worker.ask(boxed, reference, question, time_limit)
                except (EOFError, OSError):
                    if (status := worker.stop()) == -signal.SIGPROF:
                        return False
                except BaseException:
                    worker.stop()  # Its late reply would otherwise answer the next question.
                    raise
                else:
                    self._idle.append(worker)
                    return verdict
        if not worker.started:
            raise GrpoError(f"The process that checks math answers did not start (exit status {status}); see stderr.")
        return False  # The answer itself crashes the checker.

    def disconnect(self) -> None:
        for worker in self._workers:
            worker.disconnect()

    def _idle_or_new_worker(self) -> _Worker:
        try:
            return self._idle.pop()
        except IndexError:
            return self._new_worker()

    def _new_worker(self) -> _Worker:
        worker = _Worker()
        self._workers.add(worker)
        return worker


_pool = _Pool()


def compare(boxed: str, reference: str, question: str, time_limit: float) -> bool:
    """Whether two LaTeX answers are equal. Waiting for a worker, or for one to start, uses none of the time limit."""
    return _pool.compare(boxed, reference, question, time_limit)


def _start_afresh() -> None:
    """Give a forked child a pool of its own. It must neither talk to its parent's workers nor keep them alive."""
    global _pool
    _pool.disconnect()
    _pool = _Pool()


os.register_at_fork(after_in_child=_start_afresh)
