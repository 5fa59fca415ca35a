"""Declares a Python function as a tool: pydantic describes its parameters, and its docstring explains them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import docstring_parser
from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from forerun.errors import ArgumentError

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL)


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats its field's name, and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _parameters(function: Any, label: str) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters.values()
        schema = TypeAdapter(function).json_schema(schema_generator=_WithoutTitles)
    except (PydanticUserError, PydanticUndefinedAnnotation, NameError, ValueError) as error:
        reason = str(error).partition("\n")[0].partition(". Set ")[0]  # the rest is advice for pydantic's models
        raise ArgumentError(
            f"{label} cannot be described in JSON ({reason:.200}). "
            "Give its parameters types such as str, list[int] or a dataclass."
        ) from None
    if any(parameter.kind in _BY_POSITION for parameter in parameters):
        raise ArgumentError(f"{label} takes arguments by position, but a model gives them by name. Remove / and *args.")
    return schema


def describe(function: Callable[..., Any], field: str) -> dict[str, Any]:
    """A class is described as its constructor. What a `partial` has set by keyword is kept from the model."""
    original = function.func if isinstance(function, functools.partial) else function
    name = getattr(original, "__name__", "")
    if not name.isidentifier():
        raise ArgumentError(f"{field} has no name for the model to call it by. Define it with def.")
    schema = _parameters(function, f"{field} ({name})")
    if isinstance(function, functools.partial):
        for keyword in function.keywords:
            schema["properties"].pop(keyword, None)

    docstring = docstring_parser.parse(original.__doc__ or "")
    for documented in docstring.params:
        parameter = schema.get("properties", {}).get(documented.arg_name)
        if parameter is not None and documented.description:
            parameter.setdefault("description", documented.description)
    schema.pop("title", None)
    schema.pop("description", None)
    return {"name": name, "description": (docstring.description or "").strip(), "parameters": schema}
