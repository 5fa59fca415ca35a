"""Shows a reply on a terminal as it grows: wrapped at words, its reasoning dim, and its answer as Markdown."""

import time
from itertools import dropwhile

from rich.console import Console, RenderableType
from rich.live import Live
from rich.segment import Segment, SegmentLines
from rich.text import Text

from forerun.cli.markdown import THEME, Markdown, split_finished
from forerun.cli.output import printable
from forerun.replies.sections import Section

_FRAME_SECONDS = 0.04
_DRAWING_SHARE = 0.1  # of the time, at most: the model needs the core

_Line = list[Segment]


def _is_blank(line: _Line) -> bool:
    return not any(segment.text.strip() for segment in line)


def _trimmed(line: _Line) -> _Line:
    """Rich pads lines with spaces, which a narrower window would wrap."""
    text = "".join(segment.text for segment in line)
    return Segment.adjust_line_length(line, Text(text.rstrip()).cell_len)


class Screen:
    """What is finished is printed once. Only the open block is drawn again, and no more of it than fits the window."""

    def __init__(self, *, markdown: bool, console: Console | None = None) -> None:
        self._console = console or Console(theme=THEME)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._markdown = markdown
        self._is_reasoning = False
        self._open = ""
        self._needs_gap = False
        self._next_frame = 0.0

    def write(self, section: Section) -> None:
        if section.kind == "frame":
            return
        if self._is_reasoning != (section.kind == "reasoning"):
            self._needs_gap |= self._finish_open()
            self._is_reasoning = section.kind == "reasoning"
        self._open += printable(section.text)
        if time.monotonic() >= self._next_frame:
            self._draw()

    def close(self) -> None:
        self._live.update("")
        self._live.stop()
        self._finish_open()

    @property
    def _is_markdown(self) -> bool:
        return self._markdown and not self._is_reasoning

    def _draw(self) -> None:
        start = time.monotonic()
        if self._is_markdown:
            finished, self._open = split_finished(self._open)
        else:
            cut = self._open.rfind("\n") + 1
            finished, self._open = self._open[:cut], self._open[cut:]
        self._live.start()
        self._print(finished)
        visible = self._lines(self._open)[-max(1, self._console.height - 2) :]
        self._live.update(SegmentLines(visible, new_lines=True), refresh=True)
        now = time.monotonic()
        self._next_frame = now + max(_FRAME_SECONDS, (now - start) / _DRAWING_SHARE)

    def _finish_open(self) -> bool:
        """Says whether there was any text."""
        text = self._open
        self._open = ""
        self._print(text)
        return bool(text)

    def _print(self, text: str) -> None:
        lines = self._lines(text)
        if lines:
            self._live.update("")
            self._console.print(SegmentLines(lines, new_lines=True), end="")
            self._needs_gap = self._is_markdown

    def _lines(self, text: str) -> list[_Line]:
        if not text:
            return []
        plain = Text(text.removesuffix("\n"), style="dim" if self._is_reasoning else "")
        content: RenderableType = Markdown(text) if self._is_markdown else plain
        lines = [_trimmed(line) for line in self._console.render_lines(content, pad=False)]
        if self._is_markdown:  # Rich sets some kinds of block apart, and we do so for all
            lines = list(dropwhile(_is_blank, lines))
            while lines and _is_blank(lines[-1]):
                lines.pop()
        return [[], *lines] if lines and self._needs_gap else lines
