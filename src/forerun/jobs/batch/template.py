"""The text of --prompt, with its {column} placeholders."""

import re
from collections.abc import Callable

from forerun.errors import ArgumentError

# str.format would give a meaning to the dots, colons and digits that names of columns have.
_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Template:
    def __init__(self, text: str) -> None:
        if not text.strip():
            raise ArgumentError('--prompt is empty. Write one such as "Translate into French: {text}".')
        self._text = text
        self.columns = list(dict.fromkeys(piece[1] for piece in _PIECE.finditer(text) if piece[1]))

    def filled(self, cell: Callable[[str], str]) -> str:
        """A doubled brace stands for one. Braces in the cells mean nothing."""
        return _PIECE.sub(lambda piece: cell(piece[1]) if piece[1] else piece[0][0], self._text)
