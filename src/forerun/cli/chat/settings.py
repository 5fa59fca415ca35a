"""The names and values that /set takes."""

import contextlib
import re
import shlex
from collections.abc import Mapping
from typing import Any, get_origin

import click

from forerun.cli.input import with_constraints_read
from forerun.errors import ArgumentError
from forerun.options.params import CONSTRAINTS, CallParams, ModelParams, SamplingParams
from forerun.options.suggestions import hint_for, our_name
from forerun.replies.answer import answer_rule

OPTIONS = (*SamplingParams.definitions(), *CONSTRAINTS)  # they are saved with the conversation
SWITCHES = ("markdown", "verbose")  # they belong to the terminal
DEFAULT = "default"

_ASSIGNMENT = re.compile(r"(?:parameter\s+)?([^\s=]*)\s*=?\s*(.*)", re.DOTALL)  # "parameter" is Ollama's habit


def split_assignment(text: str) -> tuple[str, str]:
    """NAME VALUE or NAME=VALUE, where the name may be spelled as its flag."""
    found = _ASSIGNMENT.fullmatch(text)
    assert found
    written, value = found.groups()
    for name, option in (CallParams.definitions() | ModelParams.definitions()).items():
        if {written, f"--{written}"} & set(option.flags.split()):
            return name, value
    return our_name(written), value


def parse_switch(name: str, value: str) -> bool:
    try:
        return bool(click.BOOL(value))
    except click.BadParameter:
        raise ArgumentError(f"{name} must be on or off, not {value!r:.40}.") from None


def split_words(text: str) -> list[str]:
    """As a shell would, but a backslash stays what it is, for Windows paths."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    words.commenters = words.escape = ""
    try:
        return list(words)
    except ValueError:
        raise ArgumentError(f"A quotation mark is never closed in {text!r:.80}.") from None


def check_name(name: str) -> None:
    if name in OPTIONS:
        return
    if name in ModelParams.definitions():
        flag = ModelParams.definitions()[name].long_flag
        raise ArgumentError(f"{name} is set when the model is loaded. To load it again, use /model {flag} VALUE.")
    raise ArgumentError(f"There is no setting {name!r:.40}. {hint_for(name, [*OPTIONS, *SWITCHES])}")


def check_options(options: Mapping[str, Any]) -> None:
    for name in options:
        check_name(name)
    answer_rule(CallParams.of(options))


def _parse_value(name: str, text: str) -> object:
    kind = CallParams.definitions()[name].kind
    if kind is bool:
        return parse_switch(name, text)
    if get_origin(kind) in (tuple, Mapping):
        return [word.replace(r"\n", "\n") for word in split_words(text)]
    if kind in (int, float):
        with contextlib.suppress(ValueError):  # the option's own check says what it must be
            return kind(text)
    return with_constraints_read({name: text})[name]


def with_option(options: Mapping[str, Any], name: str, text: str) -> dict[str, Any]:
    """A schema, a regex or a grammar takes the place of any other."""
    check_name(name)
    if text == DEFAULT:
        return {key: value for key, value in options.items() if key != name}
    replaced = CONSTRAINTS if name in CONSTRAINTS else ()
    kept = {key: value for key, value in options.items() if key not in replaced}
    changed = kept | {name: _parse_value(name, text)}
    check_options(changed)
    return changed


def shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "none" if value is None else f"{value!r:.60}"
