"""Turns a reply's tokens into text that is safe to send at once."""

import codecs
from collections.abc import Sequence

from forerun.text.markers import unfinished


class Detokenizer:
    """Holds back an unfinished character, and any text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str] = (), *, drop_first_space: bool = False) -> None:
        self._stops = stops
        self._drop_space = drop_first_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped: str | None = None  # the stop string that came

    def push(self, data: bytes, *, last: bool = False) -> str:
        """The text that this token releases. After the last token nothing is held back."""
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text = self._held + self._decoder.decode(data, final=last)
        # The stop that is completed first wins, so the result does not depend on where tokens end.
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            _, start, self.stopped = min(matches)
            return text[:start]
        cut = len(text) if last else unfinished(text, self._stops)
        self._held = text[cut:]
        return text[:cut]
