"""Reads messages and commands until the user leaves."""

import difflib
from collections.abc import Callable
from typing import NamedTuple

import click
from prompt_toolkit.completion import Completer, WordCompleter

from forerun.cli.chat import settings
from forerun.cli.chat.editor import FENCE, PATHS, Editor, Entry
from forerun.cli.chat.session import Session
from forerun.cli.output import say
from forerun.errors import ArgumentError, ForerunError


class _Command(NamedTuple):
    run: Callable[[Session, str], None]
    usage: str
    help: str
    completer: Completer | None = None


_SETTING_NAMES = WordCompleter([*settings.OPTIONS, *settings.SWITCHES])
_THINK_VALUES = WordCompleter(["on", "off", settings.DEFAULT])
_COMMANDS = {
    "/set": _Command(Session.set, "[NAME VALUE]", "List the settings, or change one.", _SETTING_NAMES),
    "/system": _Command(Session.system, "[TEXT]", "Show or change the system message."),
    "/think": _Command(Session.think, "[on|off]", "Switch reasoning.", _THINK_VALUES),
    "/regen": _Command(Session.regenerate, "", "Make the last reply again, with a new seed."),
    "/read": _Command(Session.read, "FILE", "Add a text file to your next message.", PATHS),
    "/save": _Command(Session.save, "[FILE]", "Save the conversation and its settings.", PATHS),
    "/load": _Command(Session.load, "FILE", "Go on with a saved conversation.", PATHS),
    "/model": _Command(Session.model, "[MODEL] [FLAGS]", "Go on with another model or context.", PATHS),
    "/undo": _Command(Session.undo, "", "Take back the last message or change."),
    "/clear": _Command(Session.clear, "", "Forget the messages, and keep the settings."),
}
_HELP = ("/help", "/?")
_EXIT = ("/exit", "/quit", "/bye")


def _show_help() -> None:
    for name, command in _COMMANDS.items():
        say(f"  {name + ' ' + command.usage:<24} {command.help}")
    say(f"  {'/exit':<24} Leave, as Ctrl-D does.\n")
    say(f"The value `{settings.DEFAULT}` resets /set, /system and /think. Tab completes.")
    say(f"For more lines, press Alt-Enter, end a line with \\, or put them between {FENCE}.")
    say("Ctrl-C stops a reply.")


def _unknown(name: str) -> ArgumentError:
    close = difflib.get_close_matches(name, [*_COMMANDS, *_HELP, *_EXIT], n=1)
    hint = f"Did you mean {close[0]}?" if close else "See /help."
    return ArgumentError(f"Unknown command {name}. {hint} To send it as text, put {FENCE} around it.")


def _act(session: Session, entry: Entry) -> None:
    if entry.command is None:
        if entry.text.strip():
            session.send(entry.text)
    elif entry.command in _HELP:
        _show_help()
    elif entry.command not in _COMMANDS:
        raise _unknown(entry.command)
    elif entry.text and not _COMMANDS[entry.command].usage:
        raise ArgumentError(f"{entry.command} takes nothing after it.")
    else:
        _COMMANDS[entry.command].run(session, entry.text)


def chat(session: Session) -> None:
    completers = {name: command.completer for name, command in _COMMANDS.items()}
    editor = Editor(completers | {"/help": None, "/exit": None})
    say("Send a message. /help lists the commands, and Ctrl-D leaves.")
    while True:
        try:
            entry = editor.read()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if entry.command in _EXIT:
            return
        try:
            _act(session, entry)
        except ForerunError as error:
            say(f"error: {error}")
        except BrokenPipeError:  # nobody reads the replies any more
            raise
        except OSError as error:
            say(f"error: {error.filename or 'Input or output failed'}: {error.strerror or error}.")
        except MemoryError:
            say("error: The system ran out of memory. Use a smaller file, context or model.")
        except (KeyboardInterrupt, click.Abort):
            say("\nStopped.")
