"""Progress and notes, which go to standard error, and tables, which are results."""

import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:  # every command imports this file, even --version
    from rich.progress import Progress as Bar

    from forerun.backends.ops import Progress

INTERRUPTED = 130  # the exit status after Ctrl-C
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # but for tab and line feed
_QUIET_SECONDS = 0.5  # quicker work shows no progress


def printable(text: str) -> str:
    """With its control characters spelled out, so that no model or file can command the terminal."""
    return CONTROL_CHARACTER.sub(lambda found: "" if found[0] == "\r" else f"\\x{ord(found[0]):02x}", text)


def is_terminal(stream: TextIO) -> bool:
    """One that can be redrawn."""
    return stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def say(message: str) -> None:
    """A note among replies, which a terminal gets wrapped at words as they are."""
    if sys.stderr.isatty():
        wrapper = textwrap.TextWrapper(shutil.get_terminal_size().columns, break_on_hyphens=False)
        message = "\n".join(map(wrapper.fill, printable(message).split("\n")))
    note(message)


def _new_bar(label: str) -> "Bar":
    """Made only when it is due: importing Rich takes as long as a short reply."""
    from rich import console, progress

    columns = (label, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn())
    terminal = console.Console(stderr=True)
    bar = progress.Progress(*columns, console=terminal, transient=True, auto_refresh=False, redirect_stdout=False)
    bar.add_task(label)
    return bar


@contextmanager
def progress(label: str, log_seconds: float = 2) -> Iterator["Progress"]:
    """Where there is no terminal to redraw, it writes a line every `log_seconds`."""
    bar: Bar | None = None
    due = time.monotonic() + _QUIET_SECONDS
    first_line: tuple[float, int] | None = None  # the pace is counted from there, so without any loading

    def report(done: int, total: int) -> None:
        nonlocal bar, due, first_line
        if done >= total or time.monotonic() < due:
            if bar:
                bar.live.stop()
        elif (bar := bar or _new_bar(label)).console.is_terminal:
            bar.start()
            bar.update(bar.task_ids[0], completed=done, total=total, refresh=True)
        else:
            then, done_then = first_line = first_line or (time.monotonic(), done)
            left = round((time.monotonic() - then) * (total - done) / (done - done_then)) if done > done_then else 0
            note(f"{label}: {done / total:.0%}" + f", {timedelta(seconds=left)} left" * (left >= 60))
            due = time.monotonic() + log_seconds

    try:
        yield report
    finally:
        if bar:
            bar.live.stop()


def print_table(*rows: Sequence[str]) -> None:
    shown = [list(map(printable, row)) for row in rows]  # names come from files and from servers
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    for row in shown:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
