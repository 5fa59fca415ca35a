"""Reads text as people really save it: with a BOM, in UTF-16, with any line ends."""

import codecs
from pathlib import Path

from forerun.errors import ArgumentError

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes, source: str) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ArgumentError(
            f"{source} is not {error.encoding.upper()} text (line {line} has the byte "
            f"0x{error.object[error.start]:02X}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ArgumentError(f"{source} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None
