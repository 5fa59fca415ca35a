"""Options that users may write in several ways. Each parser gives the one form that the rest of Forerun reads."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from os import PathLike
from typing import Annotated, Any, NewType, get_origin

from msgspec import Meta, convert

from forerun.options.fields import ParseError, with_plain_number

# From the third on, in the order in which a list tries them.
SPEC_TYPES = (
    "auto",
    "none",
    "ngram-simple",
    "ngram-map-k",
    "ngram-map-k4v",
    "ngram-mod",
    "ngram-cache",
    "draft-simple",
    "draft-eagle3",
    "draft-mtp",
    "draft-dflash",
    "draft-dspark",
    "draft-dflash2",
)
_SPEC_ALIASES = {name: f"draft-{name}" for name in ("mtp", "eagle3", "dflash", "dspark", "dflash2")}

_TIME_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TIME_SPAN = rf"(\d{{1,20}}(?:\.\d{{1,20}})?)({'|'.join(_TIME_UNITS)})"
_A_CENTURY = 3e9

_Text = Annotated[str, Meta(min_length=1)]
_Count = Annotated[int, Meta(ge=0)]


@dataclass(frozen=True)
class ByteSize:
    count: int


@dataclass(frozen=True)
class AnswerSchema:
    plain: dict[str, Any]
    parse: Callable[[str], Any]


def _listed(value: Any) -> list[Any]:
    """One item stands for a list of one."""
    is_several = isinstance(value, Sequence | Set) and not isinstance(value, str | bytes)
    return list(value) if is_several else [value]


def unchecked(value: Any) -> Any:
    """For an object of a higher layer, which checks it."""
    return value


def path(value: Any) -> Any:
    if not isinstance(value, str | PathLike):
        raise TypeError
    return value


def device(value: Any) -> Any:
    pattern = r"^(cpu|torch-cpu|gpu|mps|(cuda|xpu|npu)(:\d\d?)?)\Z"
    return convert(str.lower(value), Annotated[str, Meta(pattern=pattern)])


def seed(value: Any) -> Any:
    if convert(value, _Count) >= 2**64:  # msgspec takes no bound beyond 63 bits
        raise ValueError
    return value


def text(value: Any) -> Any:
    return convert(value, _Text)


def texts(value: Any) -> Any:
    return convert(_listed(value), tuple[Annotated[str, Meta(pattern=r"\S")], ...])


def stops(value: Any) -> Any:
    return convert([with_plain_number(stop) for stop in _listed(value)], tuple[_Text | int, ...])


def byte_size(value: str) -> ByteSize:
    if not (found := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *([KMGT])(I?)B", value.strip().upper())):
        raise ValueError
    amount, prefix, binary = found.groups()
    unit = (1024 if binary else 1000) ** ("KMGT".index(prefix) + 1)
    return ByteSize(int(float(amount) * unit))


def kv_budget(value: Any) -> Any:
    if not isinstance(value, str):
        return convert(value, _Count)
    return int(value) if re.fullmatch(r"\d{1,12}", value.strip()) else byte_size(value)


def seconds(value: Any) -> float:
    """A number, or a duration as Ollama takes it, such as 1h30m. Less than zero is for ever."""
    if isinstance(value, str) and re.fullmatch(rf"[-+]?(?:{_TIME_SPAN}){{1,8}}", text := value.strip()):
        total = sum(float(amount) * _TIME_UNITS[unit] for amount, unit in re.findall(_TIME_SPAN, text))
        value = -total if text.startswith("-") else total
    if isinstance(value, bool) or math.isnan(number := float(value)):
        raise ValueError
    return number if 0 <= number < _A_CENTURY else math.inf


def spec_types(value: Any) -> tuple[Any, ...]:
    """Gives names, and the drafters that users wrote themselves."""
    kinds: list[Any] = []
    for item in _listed(value):
        if isinstance(item, str):
            names = (name.strip() for name in item.lower().split(","))
            kinds += [_SPEC_ALIASES.get(name, name) for name in names]
        elif not isinstance(item, type) and callable(getattr(item, "draft", None)):
            kinds.append(item)
        else:
            raise TypeError
    if not kinds or any(isinstance(kind, str) and kind not in SPEC_TYPES for kind in kinds):
        raise ValueError
    return tuple(kinds)


def _is_type(value: object) -> bool:
    """A class, a form such as list[int] or Literal["a"], or a `type` alias."""
    return isinstance(value, type | NewType) or get_origin(value) is not None or hasattr(value, "__value__")


def _schema_and_parser(value: Any) -> tuple[object, Callable[[str], Any]]:
    is_model = isinstance(value, type) and hasattr(value, "model_json_schema")
    if is_model:  # it may override these two
        return value.model_json_schema(), value.model_validate_json
    if not (_is_type(value) or hasattr(value, "validate_json")):
        return value, json.loads
    from pydantic import TypeAdapter  # slow to import

    adapter = value if isinstance(value, TypeAdapter) else TypeAdapter(value)
    return adapter.json_schema(), adapter.validate_json


def json_schema(value: Any) -> AnswerSchema:
    try:
        given, parse = _schema_and_parser(value)
        written = given if isinstance(given, str) else json.dumps(given)
        schema = json.loads(written.lstrip("\ufeff"), parse_constant=int)  # NaN is no JSON
    except (TypeError, ValueError, RuntimeError, NameError) as error:
        raise ParseError(str(error).partition("\n")[0]) from None
    return AnswerSchema(convert(schema, dict), parse)


def logit_bias(value: Any) -> Any:
    """Also takes ids as strings, as JSON has them, and the flag's list of ID+BIAS and ID-BIAS."""
    if isinstance(value, Mapping):
        pairs: list[Any] = list(value.items())
    else:
        pairs = [re.split(r"(?=\D)", written, maxsplit=1) for written in value]
    biases = {int(str(token)): float(bias) for token, bias in pairs}
    return convert(biases, dict[int, Annotated[float, Meta(le=1e6)]])
