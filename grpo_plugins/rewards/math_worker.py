"""The child process of `math_pool`, which compares answers."""

import fcntl
import logging
import os
import re
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from sympy import SympifyError
from sympy.parsing import sympy_parser

from grpo_plugins.rewards.equivalence import equivalent

_ARITHMETIC_OR_NAME = re.compile(r"(?:sqrt|exp|log|[-+*/().\deE ])++|[A-Za-z]\w*")


def _verdict(boxed: str, reference: str, question: str) -> bool:
    try:
        return equivalent(boxed, reference, question)
    except Exception:  # SymPy raises all kinds of errors on nonsense, such as the larger of two complex numbers.
        return False


def _keep_code_from_eval() -> None:
    """SymPy hands any string that it is given to `eval`. Let through only arithmetic and bare names.

    SymPy itself needs this path for `nsimplify` and its own lazy imports.
    """
    parse_expr = sympy_parser.parse_expr

    def parse_harmless(text: str, *args: Any, **kwargs: Any) -> Any:
        if not _ARITHMETIC_OR_NAME.fullmatch(text):
            raise SympifyError(text)
        return parse_expr(text, *args, **kwargs)

    sympy_parser.parse_expr = parse_harmless


def _let_the_kernel_end_this_process() -> None:
    """Die on SIGPROF (the time limit) and on SIGIO (stdin closed, so the parent is gone).

    A Python handler or thread would have to wait for a long integer operation to finish.
    """
    fatal = {signal.SIGPROF, signal.SIGIO}
    for number in fatal:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, fatal)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


def serve(connection: Connection) -> None:
    _let_the_kernel_end_this_process()
    _keep_code_from_eval()
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own time limit is off.
    equivalent(r"\frac{x}{2} + 1", "0")  # Pays for the lazy imports outside any time limit.
    with suppress(EOFError, ConnectionError):
        connection.send(True)
        while True:
            boxed, reference, question, time_limit = connection.recv()
            # CPU time, so that a busy machine cannot turn a right answer into a wrong one.
            signal.setitimer(signal.ITIMER_PROF, time_limit)
            verdict = _verdict(boxed, reference, question)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send(verdict)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
