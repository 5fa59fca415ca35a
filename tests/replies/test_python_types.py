"""Functions as tools, and types as schemas."""

import datetime
import enum
import functools
import json
import socket
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import Field, TypeAdapter, validate_call

from forerun import ArgumentError
from forerun.replies.tools import declaration_of


class Unit(enum.Enum):
    CELSIUS = "c"
    KELVIN = "k"


@dataclass
class Reading:
    """One measurement."""

    unit: Unit
    is_sure: bool


def forecast(city: Literal["Oslo", "Rome"], unit: "Unit", days: Annotated[int, Field(ge=1, le=3)] = 1):
    """Tell the weather.

    Args:
        city: Where to look.
        days: How far ahead.
    """
    return city, unit, days


def test_a_function_is_declared_from_its_types_and_its_docstring():
    function = declaration_of(forecast, "tool")["function"]
    assert (function["name"], function["description"]) == ("forecast", "Tell the weather.")
    properties = function["parameters"]["properties"]
    assert properties["city"] == {"enum": ["Oslo", "Rome"], "type": "string", "description": "Where to look."}
    assert (properties["days"]["maximum"], properties["days"]["default"]) == (3, 1)
    assert function["parameters"]["required"] == ["city", "unit"]


def test_methods_classes_and_partials_show_only_what_the_model_must_give():
    class Shop:
        async def buy(self, item: str, count=1): ...

        def close(self): ...

    tools = [Shop().buy, Shop().close, Reading, functools.partial(forecast, city="Oslo")]
    tools.append(functools.partial(takes_a_socket, peer=None))
    functions = [declaration_of(tool, "tool")["function"] for tool in tools]
    assert [(each["name"], set(each["parameters"]["properties"])) for each in functions] == [
        ("buy", {"item", "count"}),
        ("close", set()),
        ("Reading", {"unit", "is_sure"}),
        ("forecast", {"unit", "days"}),
        ("takes_a_socket", set()),
    ]


def test_a_call_of_a_function_has_arguments_that_it_accepts(llm):
    [call] = llm.chat("Rain?", tools=[forecast], tool_choice=forecast, reasoning_budget=2).tool_calls
    city, unit, days = validate_call(forecast)(**json.loads(call["function"]["arguments"]))
    assert (city in ("Oslo", "Rome"), type(unit), 1 <= days <= 3) == (True, Unit, True)


def takes_a_socket(peer: socket.socket): ...
def takes_a_stranger(peer: "Stranger"): ...  # noqa: F821
def takes_any_number(*numbers: int): ...


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (lambda: 1, "Define it with def"),
        (takes_a_socket, r"tools\[0\] \(takes_a_socket\) cannot be described.*socket"),
        (takes_a_stranger, "cannot be described.*Stranger"),
        (takes_any_number, "by position"),
    ],
)
def test_a_function_that_no_model_can_call_is_refused(llm, tool, message):
    with pytest.raises(ArgumentError, match=message):
        llm.chat("Hi", tools=[tool])


@pytest.mark.parametrize(
    "kind",
    [Reading, Unit, bool, datetime.date, Literal["a", "b"], tuple[Unit, Reading], Annotated[int, Field(gt=3, lt=9)]],
    ids=repr,
)
def test_an_answer_is_parsed_as_the_type_that_was_given(llm, kind):
    reply = llm.chat("Hi", json_schema=kind, reasoning_budget=2)
    assert reply.parsed == TypeAdapter(kind).validate_json(reply.message["content"], strict=True)
    assert reply.parsed == llm.chat("Hi", json_schema=TypeAdapter(kind), reasoning_budget=2).parsed
    assert json.loads(json.dumps(reply.to_dict()))["text"] == reply.text
