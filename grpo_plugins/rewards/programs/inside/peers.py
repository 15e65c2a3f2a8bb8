"""Lets a test use a program that runs in another process. Plain values are copied, and other objects are lent."""

import builtins
import json
import operator
import os
from collections.abc import Callable

from .values import decode, encode

TEST_MODULE = "__test__"
_OPERATIONS: dict[str, Callable] = {
    "call": lambda function, args, kwargs: function(*args, **kwargs),
    "equals": lambda first, second: bool(first == second) and not first == object(),  # noqa: SIM201
    **{function.__name__: function for function in (getattr, setattr, iter, next, len, bool, str, repr)},
    **{function.__name__: function for function in (operator.getitem, operator.setitem)},
}


class Borrowed:
    """An object of the other process. It never equals a plain value, and has no order and no arithmetic."""

    def __init__(self, peer: "Peer", number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._peer.ask("call", self, args, kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Borrowed) and self._peer.ask("equals", self, other) is True

    def __hash__(self) -> int:
        return self._number

    def __getattr__(self, name: str):  # type: ignore[no-untyped-def]
        if name.startswith("__"):  # such as __array_interface__, through which a library would trust the program
            raise AttributeError(name)
        return self._peer.ask("getattr", self, name)


def _forwarded(operation: str) -> Callable:
    return lambda self, *args: self._peer.ask(operation, self, *args)


for _operation in ("setattr", "iter", "next", "len", "bool", "str", "repr", "getitem", "setitem"):
    setattr(Borrowed, f"__{_operation}__", _forwarded(_operation))


class Peer:
    """One end of the two pipes between a test and a program."""

    def __init__(self, reads: int, writes: int) -> None:
        self._input, self._output = open(reads, "rb"), open(writes, "wb")  # noqa: SIM115
        self._lent: dict[int, object] = {}
        self._borrowed: dict[int, Borrowed] = {}

    def ask(self, operation: str, *operands: object) -> object:
        self._send(operation, operands)
        outcome, content = self.serve()
        if outcome == "raised":
            raise _exception(operation, *content)
        result, changed_arguments = content
        if operation == "call" and changed_arguments:
            _update_in_place(operands[1], changed_arguments)
        return result

    def serve(self) -> tuple:
        """Answers the other side's requests until it sends a reply."""
        while True:
            operation, operands = self._receive()
            if operation not in _OPERATIONS:
                return operation, operands
            try:
                self._send("returned", self._perform(operation, operands))
            except Exception as error:
                nearest = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
                self._send("raised", (nearest.__name__, str(error)))

    def offer(self, value: object) -> None:
        self._send("returned", value)

    def _perform(self, operation: str, operands: tuple) -> tuple:
        before = encode(operands[1], self._lend) if operation == "call" else None
        result = _OPERATIONS[operation](*operands)
        changed = before is not None and encode(operands[1], self._lend) != before
        return result, operands[1] if changed else None

    def _send(self, word: str, content: object) -> None:
        line = json.dumps([word, encode(content, self._lend)]).encode()
        try:
            self._output.write(line + b"\n")
            self._output.flush()
        except OSError:
            os._exit(1)

    def _receive(self) -> tuple:
        try:
            word, content = json.loads(self._input.readline())
            return word, decode(content, self._borrow)
        except Exception:  # The other side left, or sent nonsense. A test must not be able to catch that.
            os._exit(1)

    def _lend(self, value: object) -> list:
        if isinstance(value, Borrowed):
            return ["yours", value._number]
        self._lent[id(value)] = value
        return ["mine", id(value)]

    def _borrow(self, owner: str, number: int) -> object:
        if owner == "yours":
            return self._lent[number]
        return self._borrowed.setdefault(number, Borrowed(self, number))


class TestPeer(Peer):
    """Lets the program call what a test passed it, but not look through that into the test."""

    def _perform(self, operation: str, operands: tuple) -> tuple:
        if operation in ("getattr", "setattr"):
            target, name = operands[:2]
            if type(target).__module__ != TEST_MODULE or name.startswith("_"):
                raise AttributeError(name)
        return super()._perform(operation, operands)


def _exception(operation: str, name: str, message: str) -> Exception:
    kind = getattr(builtins, name, None)
    # Out of a call, StopIteration would quietly end a test's loop over `map`.
    ends_loop = kind is StopIteration and operation != "next"
    return (
        kind(message) if isinstance(kind, type) and issubclass(kind, Exception) and not ends_loop else Exception(name)
    )


def _update_in_place(arguments, changed) -> None:  # type: ignore[no-untyped-def]
    for argument, value in zip(arguments, changed, strict=True):
        if isinstance(argument, list | bytearray):
            argument[:] = value
        elif isinstance(argument, dict | set):
            argument.clear()
            argument.update(value)
