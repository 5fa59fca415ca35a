"""Progress and notes, which go to standard error, and tables, which are results."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # every command imports this file, even --version
    from rich.progress import Progress as Bar

    from forerun.backends.ops import Progress
    from forerun.engine.results import Completion

INTERRUPTED = 130  # the exit status after Ctrl-C
_QUIET_SECONDS = 0.5  # quicker work shows no progress


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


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


def _tokens(count: int, per_second: float) -> str:
    return f"{count} token{'s' * (count != 1)}" + (f" at {per_second:.1f}/s" if per_second else "")


def summary(completion: "Completion", ctx_size: int) -> str:
    timings = completion.timings
    parts = [
        f"prompt: {_tokens(timings.prompt_n, timings.prompt_per_second)}"
        + f" after {timings.cache_n} cached" * bool(timings.cache_n),
        f"reply: {_tokens(timings.predicted_n, timings.predicted_per_second)}",
    ]
    if timings.draft_n:
        share = timings.draft_n_accepted / timings.draft_n
        parts.append(f"drafts: {timings.draft_n_accepted} of {timings.draft_n} accepted ({share:.0%})")
    if timings.evicted_n:
        parts.append(f"evicted: {timings.evicted_n} tokens")
    if completion.finish_reason == "length":
        full = timings.cache_n + timings.prompt_n + timings.predicted_n >= ctx_size
        parts.append("cut off: the context is full (raise -c)" if full else "cut off at the limit of -n")
    if completion.finish_reason == "cancelled":
        parts.append("stopped")
    return " | ".join(parts)


def print_table(*rows: Sequence[str]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
