"""Validation of options against annotations, with errors that name the key to fix."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from grpo_plugins.api.hooks import Function
from grpo_plugins.errors import suggest

STRICT = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


def _no_bool(value: Any) -> Any:
    # YAML reads `no` and `off` as False, which pydantic would accept as the number 0.
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Number = Annotated[float, BeforeValidator(_no_bool)]
NonNegative = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[int, BeforeValidator(_no_bool), Field(ge=1)]

Model = TypeVar("Model", bound=BaseModel)


def options_model(function: Function) -> type[BaseModel]:
    """A model of the function's keyword-only parameters."""
    hints = get_type_hints(function, include_extras=True)
    options: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            default = ... if parameter.default is parameter.empty else parameter.default
            # pydantic keeps some names for itself, so those options go by an alias.
            taken = hasattr(BaseModel, name) or name.startswith("_")
            options[f"option_{name}" if taken else name] = (hints.get(name, Any), Field(default, alias=name))
    return create_model(function.__name__, __config__=STRICT, **options)


def option_values(options: BaseModel) -> dict[str, Any]:
    return {field.alias or name: getattr(options, name) for name, field in type(options).model_fields.items()}


def validate(model: type[Model], values: Mapping[str, Any], prefix: str, problems: list[str]) -> Model | None:
    """Return the validated values, or else None after adding one line per fault to `problems`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        for fault in error.errors():
            path = [str(part) for part in fault["loc"]]
            key = ".".join([prefix, *path])
            if fault["type"] == "extra_forbidden":
                hint = (
                    suggest(path[0], [field.alias or name for name, field in model.model_fields.items()])
                    if len(path) == 1
                    else ""
                )
                problems.append(f"{key} is not an option. {hint}".strip())
            elif fault["type"] == "missing":
                problems.append(f"{key} is required.")
            else:
                problems.append(f"{key}={fault['input']!r}: {fault['msg'].removeprefix('Value error, ')}.")
        return None
