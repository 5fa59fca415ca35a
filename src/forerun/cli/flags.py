"""Gives commands the flags that options/params.py defines."""

import io
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_origin

import click
from click.shell_completion import CompletionItem

from forerun.errors import ArgumentError
from forerun.options import parsers
from forerun.options.fields import Option, Params

Command = TypeVar("Command", bound=Callable[..., None])

PATH = click.Path(path_type=Path, readable=False)  # whatever opens it says what is wrong with it
POSITIVE = click.IntRange(min=1)

model_argument = click.argument("model", help="A GGUF file, a model folder, org/repo, org/repo:Q4_K_M or a set-up.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
force_flag = click.option("--force", is_flag=True, help="Replace the file if it exists.")
think_flag = click.option("--think/--no-think", default=None, help="Switch reasoning, if the model's template can.")
ray_flag = click.option("--ray", metavar="[ADDRESS]", help="Run on Ray: HOST:PORT, auto, or alone for a local cluster.")


class RayCommand(click.Command):
    """Takes what follows --ray as its value only if that looks like an address."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for index in [index for index, argument in enumerate(args) if argument == "--ray"]:
            if not re.fullmatch(r"auto|local|\w+://.*|[\w.\[\]:-]+:\d+", "".join(args[index + 1 : index + 2])):
                args[index] = "--ray=local"
        return super().parse_args(ctx, args)


def check_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ArgumentError(f"--encoding must be one such as cp1252, shift_jis or gbk, not {name!r:.40}.") from None
    return name


encoding_flag = click.option(
    "--encoding",
    metavar="NAME",
    default="utf-8",
    callback=lambda _context, _flag, name: check_encoding(name),
    help="Of input with no byte-order mark, such as cp1252.",
)


class SharedFlag(click.Option):
    """The flag of an option that Python has too."""

    def __init__(self, *declarations: Any, option: Option, **settings: Any) -> None:
        super().__init__(*declarations, **settings)
        self._option = option

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        choices = parsers.SPEC_TYPES if self.name == "spec_type" else self._option.choices
        if choices:
            return [CompletionItem(choice) for choice in choices if choice.startswith(incomplete)]
        if self._option.kind in (int, float):
            return []
        return super().shell_complete(ctx, incomplete) or [CompletionItem(incomplete, type="file")]


def _list_or_none(_context: click.Context, _flag: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return list(values) or None


def _flag_settings(option: Option) -> dict[str, Any]:
    if option.kind is bool:
        return {"is_flag": True, "default": None}
    if option.kind in (int, float):
        return {"type": option.kind, "metavar": "N" if option.kind is int else "X"}
    if get_origin(option.kind) in (tuple, Mapping):
        return {"multiple": True, "callback": _list_or_none}
    return {}


def _help(option: Option) -> str:
    text = option.help
    if option.choices:
        text += f" One of {', '.join(option.choices)}."
    shown = ",".join(option.default) if isinstance(option.default, tuple) else option.default
    if shown is None or shown is False or shown == "":
        return text
    return f"{text} [default: {shown}]"


def with_options(group: type[Params], only: Collection[str] | None = None) -> Callable[[Command], Command]:
    """Adds a flag for each option; the command receives them as **options, None where not given."""

    def decorate(command: Command) -> Command:
        for name, option in reversed(group.definitions().items()):  # decorators apply from the last up
            if only is None or name in only:
                settings = {"cls": SharedFlag, "option": option, **_flag_settings(option)}
                click.option(*option.flags.split(), name, help=_help(option), **settings)(command)
        return command

    return decorate
