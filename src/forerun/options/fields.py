"""How an option is declared, and how msgspec checks a value against its type and bounds."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Annotated, Any, Literal, Self, TypeVar, cast, get_args, get_origin

import msgspec

from forerun.errors import ArgumentError, OptionError
from forerun.options.suggestions import hint_for

Keywords = TypeVar("Keywords")

_MAX_COUNT = 2**31 - 1  # native code counts in 32 bits


class ParseError(ValueError):
    """A parser's failure whose reason users need to see."""


@dataclasses.dataclass(frozen=True)
class Option:
    flags: str  # separated by spaces
    help: str
    default: Any
    low: float
    high: float
    unset: int | None
    parse: Callable[[Any], Any] | None
    must_be: str
    advice: str
    name: str = ""
    kind: Any = None  # the field's type, without None

    @property
    def long_flag(self) -> str:
        return next(flag for flag in self.flags.replace("/", " ").split() if flag.startswith("--"))

    @property
    def label(self) -> str:
        """How messages name it."""
        return f"{self.name} ({self.long_flag})"

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    def check(self, given: object) -> Any:
        """Gives the value as its field holds it, or None if it means "not set"."""
        try:
            value = with_plain_number(given)
            if value is None or (type(value) is int and value == self.unset):
                return None
            return self.parse(value) if self.parse else self._convert(value)
        except (msgspec.ValidationError, TypeError, ValueError, OverflowError) as error:
            reason = f" [{error!s:.100}]" if isinstance(error, ParseError) else ""
            raise OptionError(self.label, f"must be {self._needed()}{reason}, not {given!r:.80}.") from None

    def _convert(self, value: object) -> Any:
        if self.kind in (int, float):
            return msgspec.convert(value, Annotated[self.kind, msgspec.Meta(ge=self.low, le=self.high)])
        return msgspec.convert(value.lower() if isinstance(value, str) else value, self.kind)

    def _needed(self) -> str:
        if self.must_be:
            return self.must_be
        if self.kind is bool:
            return "True or False"
        if self.kind is float:
            return f"a number from {self.low:g} to {self.high:g}"
        if self.kind is int:
            return f"a whole number from {self.low} " + ("up" if self.high == _MAX_COUNT else f"to {self.high}")
        return f"one of {', '.join(self.choices)}" + (f" ({self.advice})" if self.advice else "")


def option(
    flags: str,
    help: str,
    default: Any = None,
    *,
    low: float = 0,
    high: float = _MAX_COUNT,
    unset: int | None = None,
    parse: Callable[[Any], Any] | None = None,
    must_be: str = "",
    advice: str = "",
) -> Any:
    """A field of `Params`. `unset` is the value with which llama.cpp asks for the default.

    Numbers, switches and choices need only their type. Anything else has a `parse`, and says what it `must_be`.
    """
    declared = Option(flags, help, default, low, high, unset, parse, must_be, advice)
    return dataclasses.field(default=default, metadata={"option": declared})


def with_plain_number(value: object) -> object:
    """msgspec does not know NumPy's numbers."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


@dataclasses.dataclass(frozen=True)
class Params:
    """A group of options, each checked or at its default."""

    @classmethod
    def of(cls, options: Mapping[str, object]) -> Self:
        """An unknown name is an error."""
        return cls().updated(options)

    @classmethod
    def among(cls, values: Mapping[str, object]) -> Self:
        """Passes over names that are not of this group."""
        return cls.of({name: values[name] for name in cls.definitions() if name in values})

    def updated(self, options: Mapping[str, object]) -> Self:
        """Those that are not set leave their fields as they are."""
        checked = {name: self.check(name, value) for name, value in options.items()}
        return dataclasses.replace(self, **{name: value for name, value in checked.items() if value is not None})

    @classmethod
    def check(cls, name: str, value: object) -> Any:
        known = cls.definitions()
        if name not in known:
            raise ArgumentError(f"Unknown option {name!r}. {hint_for(name, known)}")
        return known[name].check(value)

    @classmethod
    @functools.cache
    def definitions(cls) -> dict[str, Option]:
        options = {}
        for field in dataclasses.fields(cls):
            members = get_args(field.type)
            kind = members[0] if members[1:] == (NoneType,) else field.type
            options[field.name] = dataclasses.replace(field.metadata["option"], name=field.name, kind=kind)
        return options


def subset(keywords: type[Keywords], values: Mapping[str, object]) -> Keywords:
    """Those of the values that a TypedDict names and that are not None, unchecked."""
    return cast(Keywords, {name: values[name] for name in keywords.__annotations__ if values.get(name) is not None})
