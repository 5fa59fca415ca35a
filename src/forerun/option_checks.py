"""The kinds of value that options take. Each check gives the value in its plain form, or says what it must be."""

import json
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from os import PathLike
from typing import Any, cast

QUANTS = ("q8_0", "q5_0", "q4_0", "bf16", "f16", "f32")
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
)
_SPEC_ALIASES = {"mtp": "draft-mtp", "eagle3": "draft-eagle3"}
DEVICES = "cpu, gpu, cuda:N, mps, xpu, npu or torch-cpu"
_MAX_COUNT = 2**31 - 1


class UnusableError(Exception):
    """Says what a value must be."""


@dataclass(frozen=True)
class Option:
    flags: str  # separated by spaces
    help: str
    check: Callable[[Any], Any]  # returns the value in its plain form
    flag_type: Any = str
    default: Any = None


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole(flags: str, help: str, low: int, high: int = _MAX_COUNT, **more: int) -> Option:
    """`unset` is the value with which llama.cpp asks for the default."""

    def check(value: Any) -> int | None:
        if is_whole(value) and value == more.get("unset"):
            return None
        if not (is_whole(value) and low <= value <= high):
            raise UnusableError(f"a whole number from {low}" + (" up" if high == _MAX_COUNT else f" to {high}"))
        return int(value)

    return Option(flags, help, check, int, more.get("default"))


def real(flags: str, help: str, low: float, high: float, default: float | None = None) -> Option:
    def check(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= cast(float, value) <= high:
            raise UnusableError(f"a number from {low:g} to {high:g}")
        return float(value)

    return Option(flags, help, check, float, default)


def choice(flags: str, help: str, choices: Sequence[str], default: str | None = None, others: str = "") -> Option:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise UnusableError(f"one of {', '.join(choices)}{others}")
        return value.lower()

    return Option(flags, f"{help} One of {', '.join(choices)}.", check, str, default)


def check_switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise UnusableError("True or False")
    return value


def check_name(value: Any) -> Any:
    if not isinstance(value, str | PathLike):
        raise UnusableError("a path or a model name")
    return value


@dataclass(frozen=True)
class ByteSize:
    count: int


def check_kv_budget(value: Any) -> int | ByteSize:
    if isinstance(value, str) and (size := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *([KMGT])(I?)B", value.strip().upper())):
        return ByteSize(int(float(size[1]) * (1024 if size[3] else 1000) ** ("KMGT".index(size[2]) + 1)))
    if isinstance(value, str) and re.fullmatch(r"\d{1,12}", value.strip()):
        return int(value)
    if not (is_whole(value) and value >= 0):
        raise UnusableError("a number of tokens, or a size such as 512MiB or 2GiB")
    return int(value)


def check_device(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"cpu|torch-cpu|gpu|mps|(cuda|xpu|npu)(:\d\d?)?", value.lower())):
        raise UnusableError(DEVICES)
    return value.lower()


def check_texts(value: Any) -> list[str]:
    texts = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise UnusableError("a text that is not blank, or a list of them")
    return texts


def check_spec_type(value: Any) -> tuple[Any, ...]:
    """Gives names, and the objects that users wrote themselves."""
    kinds: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        names = [name.strip().lower() for name in item.split(",")] if isinstance(item, str) else [item]
        kinds += [_SPEC_ALIASES.get(name, name) if isinstance(name, str) else name for name in names]
    if not kinds or not all(kind in SPEC_TYPES if isinstance(kind, str) else _is_drafter(kind) for kind in kinds):
        raise UnusableError(f"one of {', '.join(SPEC_TYPES)}; a list of them; or in Python a Drafter")
    return tuple(kinds)


def _is_drafter(value: object) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "draft", None))


def ngram_size(flag: str, help: str, default: int, low: int = 1) -> Option:
    return whole(f"--spec-ngram-{flag}", help, low, 1024, default=default)


def check_stop(value: Any) -> list[str | int]:
    stops = list(value) if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes) else [value]
    if not all((isinstance(stop, str) and stop) or is_whole(stop) for stop in stops):
        raise UnusableError("a non-empty string, or a list of such strings and token ids")
    return [stop if isinstance(stop, str) else int(stop) for stop in stops]


@dataclass(frozen=True)
class AnswerSchema:
    plain: dict[str, Any]
    parse: Callable[[str], Any]


def check_json_schema(value: Any) -> AnswerSchema:
    needed = "a JSON schema (an object, or its text), or in Python a pydantic class"
    is_class = isinstance(value, type) and hasattr(value, "model_json_schema")
    try:
        text = value if isinstance(value, str) else json.dumps(value.model_json_schema() if is_class else value)
        schema = json.loads(text.lstrip("\ufeff"), parse_constant=int)  # NaN is no JSON
    except (TypeError, ValueError, RuntimeError) as error:
        raise UnusableError(f"{needed} [{error!s:.100}]") from None
    if not isinstance(schema, dict):
        raise UnusableError(needed)
    return AnswerSchema(schema, value.model_validate_json if is_class else json.loads)


def check_regex(value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise UnusableError("a regular expression, as text")
    return value


def check_logit_bias(value: Any) -> dict[int, float]:
    """Also takes ids as strings, as JSON has them, and the flag's list of ID+BIAS and ID-BIAS."""
    try:
        if isinstance(value, Mapping):
            pairs = list(value.items())
        else:
            ids = [text[: len(text) - len(text.lstrip("0123456789"))] for text in value]
            pairs = [(token, text[len(token) :]) for token, text in zip(ids, value, strict=True)]
        biases = {int(str(token)): float(bias) for token, bias in pairs}
    except (TypeError, ValueError, AttributeError, OverflowError):
        biases = {0: math.nan}
    if not all(bias <= 1e6 for bias in biases.values()):
        raise UnusableError("a mapping from token ids to numbers up to 1e6 (as a flag: ID+BIAS or ID-BIAS)")
    return biases
