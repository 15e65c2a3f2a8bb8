"""What the checks of every kind share: binding the plugin, its example data, and turning faults into messages."""

import copy
import inspect
import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from grpo_plugins.api.hooks import Function
from grpo_plugins.api.options import option_values, options_model, validate
from grpo_plugins.api.traits import traits_of
from grpo_plugins.core.registry import Bound, installed
from grpo_plugins.errors import ConfigError, GrpoError, PluginError

# For the columns that the built-in tasks and plugins provide.
EXAMPLE_COLUMNS: dict[str, Sequence[Any]] = {
    "acc": [1.0, 0.0],
    "ground_truth": ["42", "", "x + 1"],
    "response_text": ["It is 42.", "", "41"],
    "tie_sign": [0, 1, -1],
    "n_constraints": [1, 3, 5],
    "rephrasings": [[[{"role": "user", "content": f"Wording {n}"}] for n in range(count)] for count in (3, 0, 1)],
}
STEP = 7


class Fault(Exception):
    """A failed check. The message says what happened and what to do."""


def expect(condition: Any, message: str) -> None:
    if not condition:
        raise Fault(message)


def close(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal but for the order of float64 sums."""
    scale = float(second.detach().abs().max()) if second.numel() else 0.0
    return torch.allclose(first, second, rtol=1e-6, atol=1e-9 * (1 + scale))


def bind(kind: str, plugin: str | Function, options: Mapping[str, Any]) -> Bound:
    function = installed().get(kind, plugin).function if isinstance(plugin, str) else plugin
    if not callable(function) or not hasattr(function, "__name__"):
        raise PluginError(f"A plugin must be a named function, not {function!r}.")
    problems: list[str] = []
    if (values := validate(options_model(function), options, "options", problems)) is None:
        raise ConfigError(" ".join(problems))
    try:
        traits = traits_of(kind, function, option_values(values))
    except PluginError as error:
        raise PluginError(f"{function.__name__} fails `declarations`: {error}") from None
    return Bound(function.__name__, function, option_values(values), traits)


class Suite:
    """The checks of one plugin.

    Each name in CHECKS is a method that raises Fault. The others mean nothing unless `runs` passes.
    """

    CHECKS: ClassVar[tuple[str, ...]] = ("signature", "runs", "inputs_unchanged", "repeatable", "declarations")
    ARGUMENTS: ClassVar[tuple[str, ...]]

    def __init__(self, part: Bound, columns: Mapping[str, Sequence[Any]] | None, rewards: Sequence[float] | None):
        self.part, self.traits = part, part.traits
        # Calls go through `watched`, so that every one is inspected.
        self.watched = replace(part, function=self._watch)
        self.changed: set[str] = set()
        self.examples = {**EXAMPLE_COLUMNS, **(columns or {})}
        for name in self.traits.columns:
            if isinstance(values := self.examples.get(name, ()), str) or not len(values):
                raise ConfigError(f"{part.name} declares the column {name!r}: pass columns={{{name!r}: [examples]}}.")
        if rewards is not None and not (len(set(rewards)) > 1 and all(map(math.isfinite, rewards))):
            raise ConfigError(f"rewards must hold two or more different finite numbers, not {rewards!r}.")
        self.own_levels = None if rewards is None else tuple(sorted(map(float, set(rewards))))
        self.columns_read: set[str] = set()

    def faults(self, names: Sequence[str]) -> Iterator[tuple[str, str]]:
        # These two judge the calls that the other checks have made.
        for name in sorted(names, key=lambda name: name in ("inputs_unchanged", "declarations")):
            try:
                getattr(self, name)()
            except Exception as error:
                yield name, self._explain(error)
                if name in ("signature", "runs"):
                    return

    def signature(self) -> None:
        function = self.part.function
        parameters = inspect.signature(function).parameters.values()
        positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        expect(
            len(positional) == len(self.ARGUMENTS),
            f"it takes ({', '.join(positional)}). Write it as ({', '.join(self.ARGUMENTS)}, *, options): "
            "only keyword-only parameters are options.",
        )
        problems: list[str] = []
        validate(options_model(function), self.part.options, "options", problems)
        expect(not problems, f"a default does not fit its annotation. {' '.join(problems)}")

    def declarations(self) -> None:
        for name in self.traits.columns:
            expect(name in self.columns_read, f"it never reads the column {name!r}, which runs must give. Remove it.")

    def inputs_unchanged(self) -> None:
        expect(
            not self.changed,
            f"it edited {' and '.join(sorted(self.changed))} in place. Build a new value: `x = x - y`, not `x -= y`.",
        )

    def inputs(self, *arguments: Any) -> dict[str, Any]:
        """Return what the plugin is given and must leave as it is, by name."""
        raise NotImplementedError

    def columns(self, prompts: Sequence[int]) -> "Columns":
        """For each declared column, the example that belongs to each prompt number."""
        examples = {name: self.examples[name] for name in self.traits.columns}
        values = {name: [copy.deepcopy(ex[n % len(ex)]) for n in prompts] for name, ex in examples.items()}
        return Columns(values, self.columns_read)

    def _watch(self, *arguments: Any, **options: Any) -> Any:
        before = {name: _snapshot(value) for name, value in self.inputs(*arguments).items()}
        arguments[0].step = STEP
        result = self.part.function(*arguments, **options)
        for name, value in self.inputs(*arguments).items():
            try:
                np.testing.assert_equal(_snapshot(value), before[name])  # unlike ==, it looks inside nested arrays
            except AssertionError:
                self.changed.add(name)
        return result

    def _explain(self, error: Exception) -> str:
        if isinstance(error, Fault | GrpoError):
            return str(error)
        code = getattr(inspect.unwrap(self.part.function), "__code__", None)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if code and f.filename == code.co_filename]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        return f"it raised {type(error).__name__}{place}: {error}"


class Columns(Mapping[str, Any]):
    """Notes what is read, and makes reading an undeclared column a fault."""

    def __init__(self, content: dict[str, Any], read: set[str]) -> None:
        self.content, self.read = content, read

    def __getitem__(self, name: str) -> Any:
        expect(name in self.content, f"it reads the column {name!r}. Add @declare(columns=({name!r},)).")
        self.read.add(name)
        return self.content[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.content)

    def __len__(self) -> int:
        return len(self.content)


def _snapshot(value: Any) -> Any:
    return value.detach().numpy().tobytes() if isinstance(value, Tensor) else copy.deepcopy(value)
