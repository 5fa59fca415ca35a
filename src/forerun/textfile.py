"""Reads users' text files, with any line ends.

`encoding` is the value of --encoding. It is None for a file that the flag does not govern, which is UTF-8.
"""

import io
import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from forerun.errors import ArgumentError

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_MARK = "\ufeff"
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_ENDS = ("\n", "\r")
_PIECE = 1 << 16


class Line(NamedTuple):
    number: int
    text: str  # with its end, if it has one
    fault: str | None = None


def _codec(start: bytes, encoding: str | None) -> str:
    """A byte-order mark outranks the flag, as on the web. The standard library reads marks for JSON's sake."""
    marked = json.detect_encoding(start)
    return marked if marked in _MARKED else encoding or "utf-8"


def _advice(encoding: str | None, likely: str = "cp1252") -> str:
    flag = f", or name its encoding, such as --encoding {likely}" if encoding else ""
    return f"Save the file as UTF-8{flag}."


def _not_text(source: object, encoding: str | None) -> ArgumentError:
    return ArgumentError(f"{source} is binary, or UTF-16 without a byte-order mark. {_advice(encoding, 'utf-16-le')}")


def decode_text(data: bytes, source: str, encoding: str | None = None) -> str:
    codec = _codec(data, encoding)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), codec).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        place = f"line {line} has the byte 0x{error.object[error.start]:02X}"
        raise ArgumentError(f"{source} is not {codec.upper()} text ({place}). {_advice(encoding)}") from None
    except UnicodeError:  # --encoding utf-16 insists on a mark
        raise _not_text(source, encoding) from None
    if "\0" in text:
        raise _not_text(source, encoding)
    return text


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        return decode_text(path.read_bytes(), str(path), encoding)
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None


def _lines(file: io.TextIOWrapper, longest: int, encoding: str | None) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
        if len(text) > longest and not text.endswith(_ENDS):
            while (rest := file.readline(_PIECE)) and not rest.endswith(_ENDS):
                pass
            yield Line(number, text[:_PIECE], f"It has over {longest:,} characters. Shorten it.")
        elif _ESCAPED_BYTE.search(text):
            yield Line(number, text, f"It has bytes that are not {file.encoding.upper()}. {_advice(encoding)}")
        else:
            yield Line(number, text.lstrip(_MARK))  # files that were joined have marks inside


def read_lines(
    path: Path, longest: int, encoding: str | None = None, *, keep_ends: bool = False
) -> Generator[Line, None, None]:
    """At flat memory. A line that cannot be read says why, and spoils no other.

    Every line end becomes a line feed, unless `keep_ends` is set.
    """
    try:
        with path.open("rb") as file:
            codec = _codec(file.peek(), encoding)
            with io.TextIOWrapper(file, codec, errors="surrogateescape", newline="" if keep_ends else None) as text:
                for line in _lines(text, longest, encoding):
                    if line.number == 1 and "\0" in line.text:
                        raise _not_text(path, encoding)
                    yield line
    except UnicodeError as error:
        raise ArgumentError(f"Cannot read {path}: {error}. {_advice(encoding, 'utf-16-le')}") from None
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None
