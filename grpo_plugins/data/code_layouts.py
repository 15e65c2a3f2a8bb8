"""Turns the tests of published programming problems into the list that the code reward takes."""

import ast
from typing import Any

from grpo_plugins.errors import DataError
from grpo_plugins.rewards.programs.unit_tests import Assertion, read_tests

_LONGEST_EXAMPLE = 300


def from_inputs_and_outputs(cases: dict[str, Any], question: str) -> list[Any]:
    """Make tests from APPS's layout.

    It has standard input and output, or with `fn_name` a function's arguments and results.
    """
    inputs, outputs = cases.get("inputs"), cases.get("outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise DataError(f"the tests must have as many inputs as outputs, not {cases!r:.60}.")
    pairs = list(zip(inputs, outputs, strict=True))
    if not (name := cases.get("fn_name")):
        return [{"input": _lines(given), "output": _lines(expected)} for given, expected in pairs]
    if not (isinstance(name, str) and name.isidentifier() and all(isinstance(given, list) for given in inputs)):
        raise DataError(f"fn_name must name a function, and each input list its arguments, not {cases!r:.60}.")
    function = f"Solution().{name}" if "class Solution" in question else name
    # Some problems wrap every result in a list. The results went through JSON, so the program's do too.
    wrapped = all(isinstance(expected, list) and len(expected) == 1 for expected in outputs)
    return [
        f"result = {function}({', '.join(repr(_with_number_keys(argument)) for argument in given)})\n"
        f"assert json.loads(json.dumps(result)) in {[expected, expected[0]] if wrapped else [expected]!r}"
        for given, expected in pairs
    ]


def _lines(cell: Any) -> Any:
    return "\n".join(map(str, cell)) if isinstance(cell, list) else cell


def _with_number_keys(argument: Any) -> Any:
    """Restore a mapping's integer keys, which JSON turned into text."""
    if isinstance(argument, dict) and all(str(key).removeprefix("-").isdecimal() for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def from_check_function(test: str, entry_point: str, prompt: str) -> list[str]:
    """Make tests from HumanEval's layout.

    It is a module with `check(candidate)`, which may use the prompt's other functions.
    """
    module = _parsed(test)
    check = next((node for node in module if isinstance(node, ast.FunctionDef) and node.name == "check"), None)
    if check is None or len(check.args.args) != 1:
        return from_script(test)
    setup = [*_helpers(prompt, entry_point, module), *(node for node in module if node is not check)]
    if not _are_separate(check.body):
        return [_source([*setup, check, *_parsed(f"check({entry_point})")])]
    candidate = check.args.args[0].arg
    setup += _parsed(f"{candidate} = {entry_point}") if candidate != entry_point else []
    # An `assert True` would give every program a share of the reward.
    body = [
        node for node in check.body if not isinstance(node, ast.Assert) or {candidate, entry_point} & _names([node])
    ]
    return _one_by_one(setup, body)


def from_script(test: str) -> list[str]:
    body = _parsed(test)
    return _one_by_one([], body) if _are_separate(body) else [test]


def _are_separate(body: list[ast.stmt]) -> bool:
    """Whether each assert can run without the others."""
    return all(isinstance(node, ast.Assert | ast.Import | ast.ImportFrom | ast.Pass) for node in body)


def _one_by_one(setup: list[ast.stmt], body: list[ast.stmt]) -> list[str]:
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    return [_source([*setup, *imports, node]) for node in body if isinstance(node, ast.Assert)]


def _helpers(prompt: str, entry_point: str, test: list[ast.stmt]) -> list[ast.stmt]:
    """Return the prompt's other functions, if the test uses one.

    The test must not get them from the program that it judges.
    """
    try:
        rest = [node for node in _parsed(prompt) if getattr(node, "name", None) != entry_point]
    except DataError:  # The prompt is prose.
        return []
    return rest if {getattr(node, "name", None) for node in rest} & _names(test) else []


def example_calls(test: str, question: str) -> list[str]:
    """How the test calls what the question does not name. Results are left out, so that none can be copied."""
    [assertion] = read_tests([test])
    assert isinstance(assertion, Assertion)
    nodes = [node for statement in _parsed(test)[::-1] for node in ast.walk(statement)]
    results = {
        part for node in nodes if isinstance(node, ast.Compare) for side in node.comparators for part in ast.walk(side)
    }
    calls: list[str] = []
    for node in (node for node in nodes if isinstance(node, ast.Call)):
        names = _names([node.func]) & set(assertion.wanted)
        if any(f"{name}(" not in " ".join([question, *calls]) for name in names):
            call = ast.unparse(node)
            hidden = len(call) > _LONGEST_EXAMPLE or node in results
            calls.append(f"{ast.unparse(node.func)}(...)" if hidden else call)
    return calls


def _parsed(code: str) -> list[ast.stmt]:
    try:
        return ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise DataError(f"the tests {code!r:.60} are not Python: {error}.") from None


def _source(statements: list[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))


def _names(nodes: list[Any]) -> set[str]:
    return {node.id for root in nodes for node in ast.walk(root) if isinstance(node, ast.Name)}
