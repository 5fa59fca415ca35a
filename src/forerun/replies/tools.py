"""The tools that a request declares, and which of them the reply may call."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, Self

from forerun.errors import ArgumentError
from forerun.replies.json_schema import Fault, Schema
from forerun.replies.values import allowed_by

MAX_TOOLS = 512
_NAME = re.compile(r'[^\s"\\<>\[\]{}]{1,256}')  # these would end it in one format or another
_EXAMPLE = "{'type': 'function', 'function': {'name': ..., 'description': ..., 'parameters': {...}}}"


def declaration_of(tool: object, field: str) -> dict[str, Any]:
    """In OpenAI's chat form, which templates expect. The inner mapping is taken too, or a Python function."""
    if callable(tool):
        from forerun.replies.functions import describe  # it imports pydantic, which is slow

        tool = describe(tool, field)
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str)):
        raise ArgumentError(f"{field} must be a function with a name, such as {_EXAMPLE}.")
    if not (_NAME.fullmatch(name) and name.isprintable()):
        raise ArgumentError(f"{field} is named {name!r:.60}. Use a name without blanks, quotes or brackets.")
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise ArgumentError(f"{field} must have a JSON schema as its parameters, or none.")
    if not isinstance(function.get("strict"), bool | None):
        raise ArgumentError(f"{field} must have true or false as strict, not {function['strict']!r:.40}.")
    given = {key: value for key, value in function.items() if value is not None}
    if isinstance(tool, Mapping) and tool.get("strict") is True:  # where the Responses API has it
        given.setdefault("strict", True)
    given.setdefault("description", "")
    given.setdefault("parameters", {"type": "object", "properties": {}})
    try:
        return {"type": "function", "function": json.loads(json.dumps(given, allow_nan=False))}
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{field} must be plain data, as in JSON: {error}.") from None


def _chosen(choice: object, names: list[str]) -> tuple[Any, list[str]]:
    """The mode, and the tools that it allows."""
    if callable(choice):
        choice = declaration_of(choice, "tool_choice")
    if choice in (None, "auto", "required", "none"):
        return choice or "auto", names
    if isinstance(choice, Mapping) and isinstance(allowed := choice.get("allowed_tools"), Mapping):
        mode, wanted = allowed.get("mode"), allowed.get("tools")
    else:
        mode, wanted = "named", [choice]
    if mode not in ("auto", "required", "named") or not isinstance(wanted, list) or not wanted:
        raise ArgumentError("tool_choice's allowed_tools needs a mode, auto or required, and a list of tools.")
    functions = (tool.get("function", tool) if isinstance(tool, Mapping) else tool for tool in wanted)
    asked = [function.get("name") if isinstance(function, Mapping) else function for function in functions]
    for name in asked:
        if name not in names:
            raise ArgumentError(
                f"tool_choice names {name!r:.60}, which is not among the tools. "
                f"Use auto, required, none, or one of: {', '.join(names) or '(none were given)':.500}."
            )
    return mode, [name for name in names if name in asked]


@lru_cache(4096)  # an agent sends the same tools with every request
def _log_once(name: str, fault: Fault) -> None:
    logging.getLogger("forerun").warning("The arguments of the tool %s are not held to %s.", name, fault)


@dataclass(frozen=True)
class Tools:
    declarations: list[dict[str, Any]]
    mode: Literal["auto", "required", "none"]
    allowed: list[str]
    parallel: bool

    @classmethod
    def of(cls, tools: object, choice: object, parallel: object) -> Self | None:
        if not isinstance(tools := tools or [], list | tuple) or len(tools) > MAX_TOOLS:
            raise ArgumentError(f"tools must be a list of up to {MAX_TOOLS} functions, such as {_EXAMPLE}.")
        if not isinstance(parallel, bool | None):
            raise ArgumentError(f"parallel_tool_calls must be True or False, not {parallel!r:.40}.")
        declarations = [declaration_of(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
        names = [declaration["function"]["name"] for declaration in declarations]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ArgumentError(f"Two tools are named {twice}. Give each a name of its own.")
        mode, allowed = _chosen(choice, names)
        if mode == "required" and not tools:
            raise ArgumentError("tool_choice is required, but there are no tools. Declare one, or drop tool_choice.")
        single = mode == "named" or parallel is False
        if not tools:
            return None
        made = cls(declarations, "required" if mode == "named" else mode, allowed, not single)
        if mode != "none":
            for name, schema in made.schemas.items():
                for fault in allowed_by(schema, as_arguments=True).faults:
                    made.report(name, fault)
        return made

    def report(self, name: str, fault: Fault) -> None:
        """Refuses a strict tool. Any other goes without the keyword, or one odd schema would fail thirty tools."""
        functions = (declaration["function"] for declaration in self.declarations)
        if any(each["name"] == name and each.get("strict") for each in functions):
            raise ArgumentError(
                f"The tool {name} is strict, but its schema cannot be enforced because of {fault}. "
                "Change that, or set strict to false."
            )
        _log_once(name, fault)

    @cached_property
    def schemas(self) -> dict[str, Schema]:
        """Of the arguments of each tool that is allowed."""
        functions = (declaration["function"] for declaration in self.declarations)
        return {each["name"]: each["parameters"] or {} for each in functions if each["name"] in self.allowed}
