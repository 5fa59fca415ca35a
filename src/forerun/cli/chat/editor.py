"""The line editor: several lines, completion, and a history that outlasts the run."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from forerun.cli.output import note
from forerun.text.messages import mended

FENCE = '"""'
PATHS = PathCompleter(expanduser=True)

_COMMAND = re.compile(r"(/(?:\?|[a-z]+))(?:\s+(.*))?", re.DOTALL)  # unlike a path, such as /etc/hosts


class Entry(NamedTuple):
    command: str | None
    text: str


class _PrivateHistory(FileHistory):
    """Only its owner can read it. If it cannot be kept, the chat goes on without it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        self._is_usable = True

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError:  # the first store says so
            return []

    def store_string(self, string: str) -> None:
        if not self._is_usable:
            return
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.touch(0o600)
            if self._path.is_file():  # and not /dev/null
                self._path.chmod(0o600)
            super().store_string(mended(string))
        except OSError as error:
            self._is_usable = False
            note(f"\nwarning: The history is not kept in {self._path}: {error.strerror}. Set FORERUN_HISTORY_FILE.")


def _history() -> History:
    default = platformdirs.user_state_path("forerun", False) / "history"
    name = os.environ.get("FORERUN_HISTORY_FILE", default)
    return _PrivateHistory(Path(name)) if name else InMemoryHistory()


class _CommandCompleter(Completer):
    def __init__(self, arguments: Mapping[str, Completer | None]) -> None:
        self._arguments = arguments
        self._names = WordCompleter(list(arguments), WORD=True)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        command, space, argument = document.text_before_cursor.partition(" ")
        if command.startswith("/") and not space:
            return self._names.get_completions(document, complete_event)
        completer = self._arguments.get(command)
        return completer.get_completions(Document(argument), complete_event) if completer else ()


class Editor:
    def __init__(self, commands: Mapping[str, Completer | None]) -> None:
        """Each command has what completes its argument."""
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session: PromptSession[str] = PromptSession(
            history=_history(),
            completer=_CommandCompleter(commands),
            complete_style=CompleteStyle.READLINE_LIKE,
            key_bindings=keys,
            output=create_output(sys.stderr),
        )

    def read(self) -> Entry:
        """Raises EOFError at Ctrl-D, and KeyboardInterrupt at Ctrl-C."""
        line = self._session.prompt("> ")
        found = _COMMAND.fullmatch(line.strip())
        if found:
            return Entry(found[1], self._continued(found[2] or "").strip())
        return Entry(None, self._continued(line))

    def _continued(self, text: str) -> str:
        if text.startswith(FENCE):
            text = text.removeprefix(FENCE)
            while not text.rstrip().endswith(FENCE):
                text += "\n" + self._session.prompt(". ")
            return text.rstrip().removesuffix(FENCE).strip("\n")
        while text.endswith("\\"):
            text = text[:-1] + "\n" + self._session.prompt(". ")
        return text
