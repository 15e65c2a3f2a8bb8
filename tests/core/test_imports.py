"""Imports point one way. Those inside functions count too, and those only for type checking do not."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import grpo_plugins

ROOT = Path(grpo_plugins.__file__).parent
FORMULAS = ("estimators", "losses", "corrections", "samplers", "shapers")


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def named_in(node):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from named_in(child)


@cache
def imports():
    """For each of our modules, those of ours that it imports."""
    paths = {name_of(path): path for path in ROOT.rglob("*.py") if "templates" not in path.parts}
    found = {}
    for module, path in paths.items():
        names = {name if name in paths else name.rpartition(".")[0] for name in named_in(ast.parse(path.read_text()))}
        found[module] = names & paths.keys() - {module}
    return found


def imports_between_folders():
    found = {}
    for module, others in imports().items():
        own, *theirs = (name.partition(".")[2].partition(".")[0] for name in (module, *others))
        found.setdefault(own, set()).update(set(theirs) - {own, ""})  # "" is the public names, which load lazily
    return found


def test_no_modules_or_folders_import_each_other():
    for graph in (imports(), imports_between_folders()):
        assert len(list(TopologicalSorter(graph).static_order())) == len(graph) > 10  # a cycle raises, and is named


def test_the_layers_are_those_of_the_contributors_map():
    folders = imports_between_folders()
    assert {name for name, used in folders.items() if "cli" in used} == {"__main__"}
    assert "core" in folders["hosts"] and "api" in folders["core"]
    for name in FORMULAS:
        assert not folders[name] & {"core", "hosts"}
