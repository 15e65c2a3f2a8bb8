"""Finds the installed plugins and looks them up by name."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, Generic, TypeVar

import pluggy
from pydantic import BaseModel

from grpo_plugins.api import hooks
from grpo_plugins.api.options import options_model
from grpo_plugins.api.recipe_options import RecipeOptions, in_force
from grpo_plugins.api.record import StepNotGiven
from grpo_plugins.api.traits import Traits
from grpo_plugins.core.packages import BUILT_IN, clash, plugin_packages
from grpo_plugins.errors import ConfigError, PluginError, suggest

HOOKS = {
    "estimator": "grpo_estimators",
    "loss": "grpo_losses",
    "correction": "grpo_corrections",
    "sampler": "grpo_samplers",
    "shaper": "grpo_shapers",
    "reward": "grpo_rewards",
}
T = TypeVar("T", bound=Traits, covariant=True)


@dataclass(frozen=True)
class Plugin:
    kind: str
    name: str
    owner: str
    function: hooks.Function
    options: type[BaseModel]

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""


@dataclass(frozen=True)
class Bound(Generic[T]):
    """A plugin with validated options."""

    name: str
    function: hooks.Function
    options: Mapping[str, Any]
    traits: T
    recipe: RecipeOptions | None = field(default=None, compare=False, repr=False)
    """The recipe's options for the other plugins that this one calls."""

    def __call__(self, *args: Any) -> Any:
        outer = in_force.set(self.recipe)
        try:
            return self.function(*args, **self.options)
        except StepNotGiven as error:
            error.plugin = self.name
            raise
        finally:
            in_force.reset(outer)


class Registry:
    """Plugins by kind and name. A broken or clashing plugin fails only the look-ups that may need it."""

    def __init__(self) -> None:
        self._plugins: dict[tuple[str, str], list[Plugin]] = defaultdict(list)
        self.broken: list[str] = []

    @classmethod
    def discover(cls) -> "Registry":
        """The built-ins and every entry point in the group `grpo_plugins`."""
        found = cls()
        for package in ("estimators", "losses", "corrections", "samplers", "shapers", "rewards"):
            found.add(import_module(f"grpo_plugins.{package}"), BUILT_IN)
        for owner, entry in plugin_packages():
            try:
                found.add(entry.load(), owner)
            except (Exception, SystemExit) as error:
                found.broken.append(f"{owner} ({entry.value}) failed to load: {type(error).__name__}: {error}")
        return found

    def add(self, module: object, owner: str) -> None:
        """Register all of a module's hooks, or none if one is at fault."""
        manager = pluggy.PluginManager(hooks.PROJECT)
        manager.add_hookspecs(hooks)
        manager.register(module)
        implemented = [caller.name for caller in manager.get_hookcallers(module) or []]
        if unknown := sorted(set(implemented) - set(HOOKS.values())):
            raise PluginError(f"there is no hook {unknown[0]!r}. {suggest(unknown[0], HOOKS.values())}")
        if not implemented:
            raise PluginError("it has no function marked with @hookimpl.")
        plugins = [
            Plugin(kind, function.__name__, owner, function, options_model(function))
            for kind, hook in HOOKS.items()
            for functions in getattr(manager.hook, hook)()
            for function in functions
        ]
        for plugin in plugins:
            self._plugins[plugin.kind, plugin.name].append(plugin)

    @property
    def clashes(self) -> list[str]:
        return [clash(*key, [p.owner for p in found]) for key, found in sorted(self._plugins.items()) if len(found) > 1]

    def all(self, kind: str | None = None) -> list[Plugin]:
        return [plugin for key in sorted(self._plugins) for plugin in self._plugins[key] if kind in (None, key[0])]

    def names(self, kind: str | None = None) -> set[str]:
        return {plugin.name for plugin in self.all(kind)}

    def get(self, kind: str, name: str, host_names: Iterable[str] = ()) -> Plugin:
        """The one plugin of that name. `host_names` are the host's own functions, for hints and clashes."""
        found = self._plugins.get((kind, name), [])
        owners = [plugin.owner for plugin in found] + ["the host"] * (name in host_names)
        if len(owners) > 1:
            raise PluginError(clash(kind, name, owners))
        if found:
            return found[0]
        message = f"Unknown {kind} {name!r}. {suggest(name, {*self.names(kind), *host_names})}"
        if self.broken:
            raise PluginError(" ".join([message, "It may belong to a broken plugin:", *self.broken]))
        raise ConfigError(message)


@cache
def installed() -> Registry:
    return Registry.discover()
