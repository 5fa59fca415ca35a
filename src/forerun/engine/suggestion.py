"""A completion for an editor, which wants it short and soon."""

import re

from forerun.engine.generation import Generation


class Suggestion(Generation):
    """Its limits are llama-server's n_indent and t_max_predict_ms. Neither cuts the first line."""

    least_indent = 0
    most_seconds = 0.0
    is_cut = False
    _text = ""

    def _released_text(self) -> str:
        piece = super()._released_text()
        start = len(self._text)
        self._text += piece
        if self.least_indent and (dedent := re.search(rf"\n[ \t]{{0,{self.least_indent - 1}}}(?=[^ \t])", self._text)):
            piece = piece[: dedent.end() - start]
        elif not ("\n" in piece and 0 < self.most_seconds < self._reply_seconds):
            return piece
        self.is_cut = True
        self._reason = self._reason or "stop"
        return piece
