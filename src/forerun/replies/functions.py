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


def _unbound_part(partial: functools.partial[Any]) -> Any:
    """A stand-in that lacks what the partial has set, which may be of a type that JSON cannot hold."""
    signature = inspect.signature(partial, eval_str=True)
    free = [parameter for name, parameter in signature.parameters.items() if name not in partial.keywords]
    stand_in: Any = lambda: None  # noqa: E731
    stand_in.__signature__ = signature.replace(parameters=free)
    stand_in.__annotations__ = {each.name: each.annotation for each in free if each.annotation is not each.empty}
    return stand_in


def _parameters(function: Any, label: str) -> dict[str, Any]:
    try:
        if isinstance(function, functools.partial):
            function = _unbound_part(function)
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
    """A class is described as its constructor. What a `partial` has set is kept from the model."""
    original = function.func if isinstance(function, functools.partial) else function
    name = getattr(original, "__name__", "")
    if not name.isidentifier():
        raise ArgumentError(f"{field} has no name for the model to call it by. Define it with def.")
    schema = _parameters(function, f"{field} ({name})")
    docstring = docstring_parser.parse(original.__doc__ or "")
    for documented in docstring.params:
        parameter = schema.get("properties", {}).get(documented.arg_name)
        if parameter is not None and documented.description:
            parameter.setdefault("description", documented.description)
    schema.pop("title", None)
    schema.pop("description", None)
    return {"name": name, "description": (docstring.description or "").strip(), "parameters": schema}
