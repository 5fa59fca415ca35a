"""The file that a command names."""

import os
import re
from pathlib import Path

from forerun.errors import ArgumentError


def typed_path(text: str, usage: str) -> Path:
    """The rest of the line, as people type it or as a terminal pastes a file that is dropped on it."""
    if not text or "\0" in text:
        raise ArgumentError(f"Name a file: {usage}")
    if not os.path.lexists(text):
        if len(text) > 2 and text[0] == text[-1] and text[0] in "'\"":
            text = text[1:-1]
        elif os.sep == "/":
            text = re.sub(r"\\(.)", r"\1", text)
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises on an unknown user)
