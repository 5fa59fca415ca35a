"""The forerun command. A user's mistake exits with 2 and one message, and a fault of Forerun's own with 1."""

import importlib
import io
import logging
import os
import re
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from forerun import __version__
from forerun.cli.output import INTERRUPTED, note
from forerun.errors import ForerunError, InternalError

_LLAMA_CPP_FLAGS = {"-m", "--model", "-hf", "-p", "--prompt", "-ngl"}
_DRAFT_DEVICE_FLAG = re.compile(r"-(td|tbd|ngld|ctkd|ctvd|devd)|--(spec-)?draft-(threads.*|ngl|device|type-[kv])")
# The summaries are here so that `forerun --help` imports no command.
_SECTIONS = {
    "Use a model": {
        "run": "Chat, or stream one reply.",
        "serve": "Serve the OpenAI, Anthropic and Ollama APIs, and a web page.",
        "batch": "Answer a file of prompts, or the rows of a table.",
        "decide": "Answer typed questions about a text, with probabilities.",
    },
    "Manage models": {
        "list": "List the models on this machine.",
        "pull": "Download models.",
        "rm": "Remove downloaded models.",
        "ps": "Show the models that a server has loaded.",
        "inspect": "Check a model, and show the memory that it needs.",
        "convert": "Write a model as one GGUF file.",
        "packed": "List or delete the packed copies of large models.",
    },
    "Measure and tune": {
        "bench": "Compare drafters with plain decoding.",
        "perplexity": "Measure how well a model predicts a text.",
        "train-head": "Train a draft head for a model.",
    },
    "Set up": {"completion": "Print the script for Tab completion in your shell."},
}
_COMMANDS = {name: summary for section in _SECTIONS.values() for name, summary in section.items()}
_OTHER_NAMES = {
    **dict.fromkeys(("chat", "generate", "cli"), "run"),
    **dict.fromkeys(("ls", "models"), "list"),
    **dict.fromkeys(("download", "get"), "pull"),
    **dict.fromkeys(("remove", "delete"), "rm"),
    **dict.fromkeys(("show", "info"), "inspect"),
    "start": "serve",
    "quantize": "convert",
    "help": "--help",
    "version": "--version",
}


def _no_such_command(name: str, ctx: click.Context) -> click.NoSuchCommand:
    is_model = "/" in name or name.endswith(".gguf")
    meant = f"run {name}" if is_model else _OTHER_NAMES.get(name)
    if meant:
        return click.NoSuchCommand(name, f"No such command {name!r}. Did you mean {meant!r}?", ctx=ctx)
    return click.NoSuchCommand(name, possibilities=_COMMANDS, ctx=ctx)


class _Commands(click.Group):
    """Imports only the command that is used. Each is in the module of its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if ctx.resilient_parsing:  # the shell is completing a line
                return None
            raise _no_such_command(cmd_name, ctx)
        from forerun.cli.completion import complete_models
        from forerun.cli.help import add_sections

        name = cmd_name.replace("-", "_")
        members = vars(importlib.import_module(f"forerun.cli.{name}")).values()
        command = next(member for member in members if isinstance(member, click.Command))
        add_sections(command)
        complete_models(command)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for heading, summaries in _SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [name for name in _COMMANDS if name.startswith(incomplete)]
        flags = click.Command.shell_complete(self, ctx, incomplete)
        return [*(CompletionItem(name, help=_COMMANDS[name]) for name in names), *flags]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        except click.NoSuchOption as error:
            from forerun.cli.help import with_suggestion

            raise with_suggestion(error) from None
        except click.UsageError as error:
            if "extra argument" not in error.message or ctx.invoked_subcommand not in ("run", "decide"):
                raise
            advice = "Put a text of several words in quotes, and -f before each file."
            raise click.UsageError(f"{error.message}\n{advice}", error.ctx) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120},
    epilog="To start: forerun run HuggingFaceTB/SmolLM2-360M-Instruct",
)
@click.version_option(__version__, message="forerun %(version)s", help="Show the version.")
def app() -> None:
    """Fast LLM inference on CPUs, with speculation that never changes a token."""


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the parent process
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file or pipe gets UTF-8 whatever the locale; a terminal shows what it can.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")


def main() -> None:
    # Or the threads of NumPy's OpenBLAS spin for 2^28 cycles once it is imported, on cores that the weights need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    _prepare_streams()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("forerun: %(message)s"))
    logging.getLogger("forerun").addHandler(handler)
    logging.getLogger("forerun").setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    # Unwinds, so that a half-written file is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="forerun")
    except SystemExit as usage:
        if (
            usage.code == 2
            and {"batch", "bench"}.isdisjoint(sys.argv[1:2])
            and not _LLAMA_CPP_FLAGS.isdisjoint(sys.argv)
        ):
            note('Unlike llama.cpp, Forerun has no -m, -hf, -p or -ngl. Write: forerun run MODEL "PROMPT"')
        if usage.code == 2 and (flag := next(filter(_DRAFT_DEVICE_FLAG.fullmatch, sys.argv), None)):
            note(f"Forerun has no {flag}: a drafter shares the model's threads, device and cache type.")
        raise
    except ForerunError as error:
        note(f"error: {error}")
        sys.exit(1 if isinstance(error, InternalError) else 2)
    except OSError as error:  # such as a full disk under standard output
        note(f"error: {error.filename or 'Input or output failed'}: {error.strerror or error}.")
        sys.exit(2)
    except MemoryError:
        note(
            "error: The system ran out of memory. Use a smaller context (-c), fewer bits (--quant) or a smaller model."
        )
        sys.exit(2)
