"""Reads the texts that a command is given: files, and what is piped in."""

import contextlib
import os
import select
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from forerun.cli.output import note
from forerun.errors import ArgumentError
from forerun.textfile import decode_text, read_text

STANDARD_INPUT = Path("-")
_PATIENCE_SECONDS = 1


def read_standard_input(encoding: str | None) -> str:
    # A pipe that a parent process merely left open never ends, and would look like a hang.
    message = "Waiting for standard input to end. If there is none, add </dev/null."
    reminder = threading.Timer(_PATIENCE_SECONDS, note, [message])
    reminder.start()
    try:
        return decode_text(sys.stdin.buffer.read(), "Standard input", encoding)
    finally:
        reminder.cancel()


def read_file(path: Path, encoding: str | None) -> str:
    """An empty one is most often the output of a step that failed."""
    is_piped = path == STANDARD_INPUT
    text = read_standard_input(encoding) if is_piped else read_text(path, encoding)
    if not text.strip():
        raise ArgumentError(f"{'Standard input' if is_piped else path} is empty. Put a text in it, or leave it out.")
    return text


def _is_standard_input(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
    except OSError:
        return False


def _link(path: str) -> Path | None:
    try:
        return Path(path).readlink()
    except OSError:
        return None


def _is_in_a_pipeline() -> bool:
    """Whether standard input is another program's output, and not a pipe that a parent left open."""
    ours = _link("/proc/self/fd/0")
    others = set(psutil.pids()) - {os.getpid(), os.getppid()}
    if ours and any(_link(f"/proc/{pid}/fd/{output}") == ours for pid in others for output in (1, 2)):
        return True
    # Where /proc does not tell: an interactive shell makes a pipeline's first command the leader of its process group.
    with contextlib.suppress(psutil.Error):
        return os.getpgrp() != os.getpid() and psutil.Process(os.getpgrp()).ppid() == os.getppid()
    return False


def _is_readable(seconds: float) -> bool:
    try:
        readable, _, _ = select.select([sys.stdin], [], [], seconds)
    except OSError:  # it is no file of the system's, so reading will tell
        return True
    return bool(readable)


def _is_idle() -> bool:
    if sys.platform == "win32":  # which cannot poll a pipe
        return False
    return not (_is_readable(0) or _is_in_a_pipeline() or _is_readable(_PATIENCE_SECONDS))


def read_documents(files: Sequence[Path], encoding: str) -> list[str]:
    """Every file, and then what is piped in, unless one of the files was that."""
    texts = [read_file(path, encoding) for path in files]
    if sys.stdin.isatty() or any(path == STANDARD_INPUT or _is_standard_input(path) for path in files):
        return texts
    if files and _is_idle():
        note("warning: Standard input is open but has sent nothing, so it is left out. To wait for it, add -f -.")
        return texts
    piped = read_standard_input(encoding)
    return [*texts, piped] if piped else texts


def with_constraints_read(options: dict[str, Any]) -> dict[str, Any]:
    """On the command line, a schema or a grammar may be the name of a file."""
    schema, grammar = options.get("json_schema"), options.get("grammar")
    if schema and not schema.lstrip().startswith("{"):
        schema = read_text(Path(schema))
    if grammar and "::=" not in grammar:
        if not Path(grammar).exists():
            raise ArgumentError(f'The grammar {grammar!r:.80} is neither a file nor a rule such as: root ::= "yes"')
        grammar = read_text(Path(grammar))
    return options | {"json_schema": schema, "grammar": grammar}
