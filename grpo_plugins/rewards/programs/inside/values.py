"""Turns values into JSON and back, so that a test gets a plain copy of a result and none of its behaviour."""

from collections.abc import Callable
from importlib import import_module

_SEQUENCES = {
    *(f"builtins.{name}" for name in ("list", "tuple", "set", "frozenset", "bytes", "bytearray")),
    "collections.deque",
}
_MAPPINGS = {"builtins.dict", "collections.Counter", "collections.OrderedDict"}
_WRITTEN = {"builtins.complex", "decimal.Decimal", "fractions.Fraction"}
_DATES = {"datetime.date", "datetime.datetime", "datetime.time"}
_FIELDS = {"builtins.range": ("start", "stop", "step"), "datetime.timedelta": ("days", "seconds", "microseconds")}
_ARRAY = "numpy.ndarray"
_COPIED = {*_SEQUENCES, *_MAPPINGS, *_WRITTEN, *_DATES, *_FIELDS, _ARRAY}


def encode(value: object, lend: Callable[[object], list]) -> object:
    """Turn a value into JSON's types.

    A scalar stays as it is, and anything else becomes `[kind, content]`. `lend` takes what cannot be copied.
    """
    if value is None or isinstance(value, int | float | str):
        return value
    for base in type(value).__mro__:
        kind = f"{base.__module__}.{base.__name__}"
        if kind == "numpy.generic":
            return encode(value.item(), lend)  # type: ignore[attr-defined]
        if kind in _COPIED:
            return [kind, _content(kind, value, lend)]
    return lend(value)


def _content(kind: str, value, lend: Callable[[object], list]) -> object:  # type: ignore[no-untyped-def]
    if kind in _SEQUENCES:
        return [encode(item, lend) for item in value]
    if kind in _MAPPINGS:
        return [[encode(key, lend), encode(item, lend)] for key, item in value.items()]
    if kind in _FIELDS:
        return [getattr(value, name) for name in _FIELDS[kind]]
    return encode(value.tolist(), lend) if kind == _ARRAY else str(value)


def decode(data: object, borrow: Callable[[str, int], object]) -> object:
    """Turn JSON back into a value, of the types above only, whatever `data` asks for.

    `borrow` takes every other kind.
    """
    if isinstance(data, dict):
        raise ValueError("No value is encoded as a JSON object.")
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind not in _COPIED:
        return borrow(kind, content)
    module, name = kind.split(".")
    build = getattr(import_module(module), "array" if kind == _ARRAY else name)
    if kind in _SEQUENCES:
        return build([decode(item, borrow) for item in content])
    if kind in _MAPPINGS:
        return build({decode(key, borrow): decode(item, borrow) for key, item in content})
    if kind in _FIELDS:
        return build(*content)
    return build.fromisoformat(content) if kind in _DATES else build(decode(content, borrow))
