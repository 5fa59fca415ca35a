"""Reads GGUF headers.

The `gguf` package's reader trusts the counts in a file and takes seconds over a large vocabulary.
This one checks each count against the file's length before it acts on it.
"""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from forerun.checkpoint.files import GGUF_MAGIC, cut_off, foreign_file, open_binary
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import WeightType, block_of, tensor_bytes
from forerun.errors import ModelError

SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MAX_ENTRIES = 1 << 16  # keys, or tensors
_MAX_ITEMS = 1 << 21  # strings in one array: several times the largest list of merges
_MAX_HEADER = 1 << 26  # bytes, of which a vocabulary of 250,000 tokens takes a sixth
_MAX_ALIGNMENT = 1 << 20
_RUN_BYTES = 1 << 15  # of strings that are split at once
_RUN_STRINGS = 1 << 11  # about as many as that holds


def _split_short_strings(data: bytes, most: int) -> tuple[list[str], int]:
    """The strings that `data` starts with, and their size. It gives none unless all are short and lack NULs.

    The length before such a string is one byte and seven zeros, so all can be found without walking through them.
    """
    if len(data) < 8:
        return [], 0
    words = np.ndarray(len(data) - 7, "<u8", data, strides=1).copy()  # one at every byte
    starts = np.flatnonzero((words > 0) & (words < 256))[: most + 1]
    if len(starts) < 2 or starts[0] != 0:
        return [], 0
    starts, ends = starts[:-1], starts[1:]
    if not np.array_equal(starts + 8 + words[starts].astype(np.intp), ends):
        return [], 0
    run = np.frombuffer(data, np.uint8, ends[-1]).copy()
    run[starts] = 0
    if len(run) - np.count_nonzero(run) != 8 * len(starts):
        return [], 0
    return run.tobytes().decode(errors="replace").split("\0" * 8)[1:], len(run)


class _Header:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data = path, data
        self.offset = len(GGUF_MAGIC)

    def damaged(self, why: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {why}. Download it again.")

    def _overrun(self, end: int) -> ModelError:
        too_long = end <= self._path.stat().st_size
        return self.damaged(f"its header is over {_MAX_HEADER:,} bytes") if too_long else cut_off(self._path, end)

    def _need(self, count: int) -> None:
        if self.offset + count > len(self._data):
            raise self._overrun(self.offset + count)

    def take(self, count: int) -> bytes:
        self._need(count)
        self.offset += count
        return self._data[self.offset - count : self.offset]

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, limit: int, what: str, code: str = "Q") -> int:
        count: int = self.scalar(code)
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}")
        return count

    def string_array(self, count: int) -> list[str]:
        """A vocabulary and its merges are half a million strings."""
        self._need(8 * count)
        strings: list[str] = []
        while left := count - len(strings):
            run, size = _split_short_strings(self._data[self.offset : self.offset + _RUN_BYTES], left)
            self.offset += size
            strings += run or self.strings(min(left, _RUN_STRINGS))
        return strings

    def strings(self, count: int) -> list[str]:
        self._need(8 * count)
        data, size, offset, length_at = self._data, len(self._data), self.offset, struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = offset + 8
            offset = start + length_at(data, offset)[0] if start <= size else start
            if offset > size:
                raise self._overrun(offset)
            strings.append(data[start:offset].decode(errors="replace"))
        self.offset = offset
        return strings

    def value(self, kind: int) -> Any:
        """Arrays of strings become lists, and arrays of numbers NumPy arrays."""
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.strings(1)[0]
        if kind == _ARRAY:
            kind, count = self.scalar("I"), self.count(_MAX_ITEMS, "items in an array")
            if kind == _STRING:
                return self.string_array(count)
            if kind in _SCALARS:
                dtype = np.dtype("<" + _SCALARS[kind])
                return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        raise self.damaged("it nests arrays" if kind == _ARRAY else f"it has a value of unknown type {kind}")

    def tensor_entry(self) -> tuple[str, tuple[int, ...], WeightType, int]:
        name = self.strings(1)[0][:200]
        shape = tuple(reversed([self.scalar("Q") for _ in range(self.count(4, "dimensions", "I"))]))
        type_id, offset = self.scalar("I"), self.scalar("Q")
        try:
            weight_type = WeightType(type_id)
        except ValueError:
            raise ModelError(
                f"{self._path} stores {name} as type {type_id}, which is unknown. "
                "Upgrade Forerun, or use another quantisation."
            ) from None
        if shape == (0,) and name.startswith("rope_factors_"):  # as Ollama writes a Phi that has none
            return name, shape, WeightType.F32, 0
        if not shape or not math.prod(shape) or shape[-1] % block_of(weight_type)[0]:
            raise self.damaged(f"{name} cannot have the shape {list(shape)} as {weight_type.name}")
        return name, shape, weight_type, offset


def _parse(path: Path, header: _Header) -> tuple[dict[str, Any], list[Tensor]]:
    if (version := header.scalar("I")) not in (2, 3):
        raise ModelError(f"{path} is GGUF version {version}; Forerun reads little-endian versions 2 and 3.")
    tensor_count, key_count = header.count(_MAX_ENTRIES, "tensors"), header.count(_MAX_ENTRIES, "keys")
    metadata = {header.strings(1)[0]: header.value(header.scalar("I")) for _ in range(key_count)}
    entries = [header.tensor_entry() for _ in range(tensor_count)]
    entries = [entry for entry in entries if entry[1] != (0,)]

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or not 0 < alignment <= _MAX_ALIGNMENT or alignment & (alignment - 1):
        raise header.damaged(f"its alignment is {alignment!r:.40}")
    start = header.offset + -header.offset % alignment
    end = max((start + at + tensor_bytes(kind, shape) for _, shape, kind, at in entries), default=0)
    if end > path.stat().st_size:
        raise cut_off(path, end)
    return metadata, [Tensor.in_file(name, shape, path, start + at, kind) for name, shape, kind, at in entries]


def _read_part(path: Path) -> tuple[dict[str, Any], list[Tensor]]:
    with open_binary(path) as file:
        if file.read(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise foreign_file(path, "a GGUF file")
        with mmap.mmap(file.fileno(), min(path.stat().st_size, _MAX_HEADER), access=mmap.ACCESS_READ) as data:
            return _parse(path, _Header(path, data))


def part_names(name: str) -> list[str]:
    """Every part of a split file, given the name of any one."""
    if not (match := SPLIT_NAME.fullmatch(name)) or not int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}.gguf" for number in range(1, int(match[3]) + 1)]


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and tensors of a file, or of the whole set that it is a part of."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    for part in paths:
        if not part.exists():
            raise ModelError(f"{part} is missing. Put all {len(paths)} parts of the model in one folder.")
    parts = [_read_part(part) for part in paths]
    metadata = parts[0][0]
    if isinstance(count := metadata.get("split.count"), int) and count > len(paths):
        raise ModelError(f"{path} is one of {count} parts. Keep their names, such as NAME-00001-of-{count:05}.gguf.")
    tensors: dict[str, Tensor] = {}
    for tensor in (tensor for _, part_tensors in parts for tensor in part_tensors):
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise ModelError(f"{tensor.path} is damaged: {tensor.name} occurs twice. Download it again.")
    return metadata, tensors
