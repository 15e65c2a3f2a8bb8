"""The child process of `math_pool`, and the only place that imports math-verify."""

import fcntl
import logging
import os
import re
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import SympifyError
from sympy.parsing import sympy_parser

_WHOLE_BOX = [LatexExtractionConfig(boxed_match_priority=0)]
_ARITHMETIC_OR_NAME = re.compile(r"(?:sqrt|exp|log|[-+*/().\deE ])++|[A-Za-z]\w*")


def equivalent(boxed: str, reference: str) -> bool:
    return verify(_parse(reference), _parse(boxed), timeout_seconds=None)


def _parse(latex: str) -> list[Any]:
    # Boxed and matched first, the text is parsed whole. Otherwise math-verify settles for a part: 2 for 2\sqrt{3}.
    return parse(rf"\boxed{{{latex}}}", _WHOLE_BOX, extraction_mode="first_match", parsing_timeout=None)


def _keep_code_from_eval() -> None:
    """SymPy hands any string that it is given to `eval`. Let through only arithmetic and bare names.

    latex2sympy needs this path for number literals, and SymPy for `nsimplify` and its own lazy imports.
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
    equivalent(r"\frac{x}{2} + 1", r"1 + 0.5x")  # Pays for the lazy imports outside any time limit.
    with suppress(EOFError, ConnectionError):
        connection.send(True)
        while True:
            boxed, reference, time_limit = connection.recv()
            # CPU time, so that a busy machine cannot turn a right answer into a wrong one.
            signal.setitimer(signal.ITIMER_PROF, time_limit)
            verdict = equivalent(boxed, reference)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send(verdict)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
