"""Finds any of several fixed strings in a text."""

import re
from collections.abc import Collection


def any_of(markers: Collection[str]) -> re.Pattern[str]:
    """The longest wins, and split() keeps it."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)") + ")")


def unfinished(text: str, markers: Collection[str]) -> int:
    """Where the end of the text may be the start of a marker; its length if nowhere."""
    starts = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
    return next((start for start in starts if any(marker.startswith(text[start:]) for marker in markers)), len(text))
