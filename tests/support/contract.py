"""Reads the adapter's source and verl's, to find everything that the one takes from the other."""

import ast
import hashlib
import inspect
import pkgutil
import re
from collections import defaultdict
from functools import cache
from importlib import import_module
from itertools import accumulate
from pathlib import Path

import verl
from omegaconf import OmegaConf
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

import grpo_plugins.hosts.verl as adapter
from grpo_plugins.dotted import flatten
from grpo_plugins.hosts.verl.learner.lean.engine import LeanEngine
from support.rig import composed

SECTIONS = ("actor_rollout_ref", "algorithm", "critic", "data", "distillation", "reward", "trainer", "transfer_queue")
KEY = re.compile(rf"(?:{'|'.join(SECTIONS)})(?:\.\w+)+")


@cache
def modules():
    """Each of the adapter's modules, with its syntax tree."""
    names = [found.name for found in pkgutil.walk_packages(adapter.__path__, f"{adapter.__name__}.")]
    return {module: ast.parse(Path(module.__file__).read_text()) for module in map(import_module, names)}


@cache
def _verls_sources():
    return [path.read_text() for path in Path(verl.__file__).parent.rglob("*.py")]


def _nodes(trees, *kinds):
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kinds)]


def _digest(texts):
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:12]


def _is_verls(thing):
    return getattr(thing, "__module__", "").startswith("verl.")


def _is_written(member):
    """Whether it is a function with a source, unlike those that a dataclass generates."""
    return inspect.isfunction(member) and inspect.unwrap(member).__code__.co_filename != "<string>"


@cache
def _tree(thing):
    return ast.parse(f"if True:\n{source}" if (source := inspect.getsource(thing))[0] == " " else source)


def subclasses():
    """Our classes that extend one of verl's."""
    yield type("Lean", (LeanEngine, FSDPEngineWithLMHead), {})  # as it is put together at run time
    for module in modules():
        for _, member in inspect.getmembers(module, inspect.isclass):
            if member.__module__ == module.__name__ and any(map(_is_verls, member.__mro__)):
                yield member


def _call_and_result(function):
    """A function's parameters, and a hash of what it returns or yields."""
    results = [ast.unparse(node) for node in _nodes([function], ast.Return, ast.Yield) if node.value]
    arguments = function.args
    names = [each.arg for each in (*arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg) if each]
    return ", ".join(names) + (f"; gives {_digest(results)}" if results else "")


def _definition(function):
    return _nodes([_tree(inspect.unwrap(function))], ast.FunctionDef, ast.AsyncFunctionDef)[0]


def overrides():
    """Each method that we override. Where ours never calls verl's, a hash of all of verl's source is added."""
    found = {}
    for ours in subclasses():
        verls = {}
        for base in filter(_is_verls, reversed(ours.__mro__)):
            verls |= {name: (base, member) for name, member in vars(base).items() if _is_written(member)}
        for name, (base, theirs) in verls.items():
            override = getattr(ours, name)
            if _is_written(override) and override.__module__.startswith("grpo_plugins."):
                found[key := f"{base.__name__}.{name}"] = _call_and_result(_definition(theirs))
                abstract = getattr(theirs, "__isabstractmethod__", False)
                if not abstract and f"super().{name}" not in inspect.getsource(override):
                    found[key] += f"; replaced {_digest([inspect.getsource(theirs)])}"
    return found


def imported_functions():
    found = {}
    for node in _nodes(modules().values(), ast.ImportFrom):
        if node.module.split(".")[0] == "verl" and not re.search("megatron|mcore", node.module):
            for alias in node.names:
                if _is_written(member := getattr(__import__(node.module, fromlist=[alias.name]), alias.name)):
                    found[f"{node.module}.{alias.name}"] = _call_and_result(_definition(member))
    return found


def _defined_in(trees):
    """The names of methods, of class attributes and of attributes that are set on `self`."""
    names = {node.name for node in _nodes(trees, ast.FunctionDef, ast.AsyncFunctionDef)}
    for node in _nodes(trees, ast.ClassDef):
        fields = [line for line in node.body if isinstance(line, ast.Assign | ast.AnnAssign)]
        names |= {name.id for name in _nodes(fields, ast.Name) if isinstance(name.ctx, ast.Store)}
    return names | {node.attr for node in _on_self(trees) if isinstance(node.ctx, ast.Store)}


def _on_self(trees):
    return [node for node in _nodes(trees, ast.Attribute) if ast.unparse(node.value) == "self"]


def private_names():
    """Each private method or attribute that we use and do not define, with what verl gives under that name."""
    trees = modules().values()
    used = {node.attr for node in _nodes(trees, ast.Attribute) if re.match("_[a-z]", node.attr)} - _defined_in(trees)
    # Megatron is not installed beside these tests, so `overrides` cannot see that engine's class.
    used.add("_lm_head_logits_processor")
    mention, found = re.compile(rf"(?:def |self\.)(?:{'|'.join(used)})\b"), defaultdict(set)
    theirs = [ast.parse(source) for source in _verls_sources() if mention.search(source)]
    for node in _nodes(theirs, ast.FunctionDef, ast.AsyncFunctionDef):
        found[node.name].add(_call_and_result(node))
    for node in _nodes(theirs, ast.Assign, ast.AnnAssign):
        for target in _on_self([node]):
            if isinstance(target.ctx, ast.Store) and node.value:
                found[target.attr].add(f"set to {_digest([ast.unparse(node.value)])}")
    return {name: " | ".join(sorted(found[name])) for name in used & found.keys()}


def missing_attributes():
    """For each of our classes and mixins, what it reads on `self` though no class that is built with it provides it."""
    provided = defaultdict(set)
    # Some attributes are set from outside, on an object of ours.
    attributes = _nodes(modules().values(), ast.Attribute)
    given = {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) != "self"}
    for whole in subclasses():
        ours = [base for base in whole.__mro__ if base.__module__.startswith("grpo_plugins.")]
        trees = [_tree(base) for base in ours]
        # A bare annotation of ours only tells mypy what verl is expected to set.
        promised = {node.target.id for node in _nodes(trees, ast.AnnAssign) if not node.value and node.simple}
        verls = _defined_in([_tree(base) for base in whole.__mro__ if _is_verls(base)])
        for base in ours:
            provided[base] |= verls | (_defined_in(trees) - promised) | (promised & given) | set(dir(whole))
    return {base.__name__: {node.attr for node in _on_self([_tree(base)])} - names for base, names in provided.items()}


def _settings_used():
    """The dotted keys of verl's config that the adapter names: in whole strings, or as attributes of a config."""
    found = set()
    for module, tree in modules().items():
        for node in _nodes([tree], ast.Constant, ast.JoinedStr):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            pieces = [
                part.value if isinstance(part, ast.Constant) else vars(module).get(ast.unparse(part.value), "?")
                for part in parts
            ]
            found.add("".join(map(str, pieces)))
        called = {node.func for node in _nodes([tree], ast.Call)}
        for node in _nodes([tree], ast.Attribute):
            path = ast.unparse(node.value if node in called else node)
            found.add(path.replace("rollout_config.", "config.actor_rollout_ref.rollout.").partition("config.")[2])
    return {key for key in found if KEY.fullmatch(key) and not key.endswith((".pt", ".tmp"))}  # those are files


def unlisted_settings():
    """The keys that we name and verl's YAML lacks. One that verl retires would read as None, without a sign."""
    listed = set()
    for config in (composed(), composed("model_engine=megatron")):
        for key in flatten(OmegaConf.to_container(config)):
            listed.update(accumulate(key.split("."), "{}.{}".format))
    return {
        key: "in verl's code" if any(key.rpartition(".")[2] in text for text in _verls_sources()) else "not in verl"
        for key in _settings_used() - listed
    }
