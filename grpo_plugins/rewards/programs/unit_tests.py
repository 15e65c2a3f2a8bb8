"""Reads a row's tests, and works out which of the names in an assertion are the program's."""

import ast
import builtins
import json
import math
import symtable
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

from grpo_plugins.errors import DataError

_MODULES = {name: name for name in sys.stdlib_module_names} | {"numpy": "numpy", "np": "numpy"}


class Assertion(NamedTuple):
    code: str
    wanted: list[str]
    """The names that the program must supply."""
    modules: dict[str, str]
    """The modules that the assertion uses without importing them, by the names that it uses."""


class Pair(NamedTuple):
    input: str
    output: str

    def is_met_by(self, printed: str) -> bool:
        """Whether the lines have the same words. Empty lines do not count, and a decimal may be off by a millionth."""
        lines = (filter(None, map(str.split, text.splitlines())) for text in (printed, self.output))
        return all(
            len(ours) == len(theirs) and all(map(_same_word, ours, theirs))
            for ours, theirs in zip_longest(*lines, fillvalue=())
        )


UnitTest = Assertion | Pair


def _same_word(printed: str, expected: str) -> bool:
    try:
        return printed == expected or (
            "." in expected and math.isclose(float(printed), float(expected), rel_tol=1e-6, abs_tol=1e-6)
        )
    except ValueError:
        return False


def read_tests(tests: Any) -> list[UnitTest]:
    """Read tests from a list of assertions or of `{"input": ..., "output": ...}`, or from such a list as JSON text."""
    try:
        listed = json.loads(tests) if isinstance(tests, str) else tests
        listed = [] if isinstance(listed, str | Mapping) else list(listed)
    except (ValueError, TypeError):
        listed = []
    if not listed:
        raise DataError(
            f'The tests must be a list of assertions or of {{"input": ..., "output": ...}}, not {tests!r:.200}. '
            "`grpo-plugins prepare --task code` converts the layouts of published sets."
        )
    return [_assertion(test) if isinstance(test, str) else _pair(test) for test in listed]


def _pair(test: Any) -> Pair:
    if not isinstance(test, Mapping) or not all(isinstance(test.get(key), str) for key in ("input", "output")):
        raise DataError(f"A test must be an assertion, or have an input and an output as text, not {test!r:.200}.")
    return Pair(test["input"], test["output"])


@lru_cache(maxsize=1024)  # a group's responses share their tests
def _assertion(code: str) -> Assertion:
    try:
        tree, table = ast.parse(code), symtable.symtable(code, "test", "exec")
    except (SyntaxError, ValueError, RecursionError) as error:
        raise DataError(f"The test {code!r:.200} is not Python: {error}.") from None
    if not any(isinstance(node, ast.Assert | ast.Raise) for node in _run_nodes(tree)):
        raise DataError(f"The test {code!r:.200} runs no assert, so that any program would pass it.")
    defined = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()}
    undefined = set(_global_names(table)) - defined
    dotted = {node.value.id for node in ast.walk(tree) if _is_attribute_of_name(node)}  # type: ignore[attr-defined]
    modules = {name: _MODULES[name] for name in undefined & dotted & _MODULES.keys()}
    # A program that could replace `abs` or `math` could pass `abs(f(1) - 2) < 0.1`. So it supplies a built-in's name
    # only where nothing else is asked of it, as in `assert sum(10, 15) == 6`.
    wanted = undefined - modules.keys() - vars(builtins).keys() or undefined - modules.keys()
    return Assertion(code, sorted(wanted), modules)


def _run_nodes(tree: ast.Module) -> Iterator[ast.AST]:
    """Every node, but for those in functions that the test defines and never names."""
    named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for statement in tree.body:
        if not isinstance(statement, ast.FunctionDef) or statement.name in named:
            yield from ast.walk(statement)


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for inner in table.get_children():
        yield from _global_names(inner)


def _is_attribute_of_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
