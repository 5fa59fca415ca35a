"""A tensor that is still in its file, and the conversions made while it is read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import gguf
import numpy as np
from gguf import GGMLQuantizationType as WeightType
from numpy.typing import NDArray

from forerun import _native
from forerun.errors import ModelError

__all__ = ["FLOAT_TYPES", "Bytes", "Floats", "Tensor", "WeightType", "swap_rope_layout", "tensor_bytes"]

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]

FLOAT_TYPES = (WeightType.F32, WeightType.F16, WeightType.BF16)
# Tensors are read in slabs, never mapped: loading then holds nothing twice, and a file that is cut
# short meanwhile gives an error rather than a bus fault.
_SLAB_WEIGHTS = 1 << 19


def tensor_bytes(weight_type: WeightType, shape: tuple[int, ...]) -> int:
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[weight_type]
    return math.prod(shape) // block_weights * block_bytes


def swap_rope_layout(rows: Bytes, head_dim: int, *, to_halves: bool) -> Bytes:
    """GGUF's `llama` keeps the two rows of a rotated pair adjacent; we keep them half a head apart."""
    head = (head_dim // 2, 2) if to_halves else (2, head_dim // 2)
    return rows.reshape(-1, *head, rows.size // len(rows)).swapaxes(1, 2).reshape(rows.shape)


def _decode(rows: Bytes, weight_type: WeightType) -> Floats:
    if weight_type == WeightType.BF16:  # several times faster than the general path
        return np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return gguf.quants.dequantize(rows, weight_type)


def _encode(rows: Floats, weight_type: WeightType) -> Bytes:
    if weight_type in FLOAT_TYPES:
        with np.errstate(over="raise"):
            return gguf.quants.quantize(rows, weight_type).view(np.uint8)
    out = np.empty((len(rows), tensor_bytes(weight_type, rows.shape[1:])), np.uint8)
    _native.quantize(weight_type, rows, out)
    return out


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # in NumPy's order: a matrix is [channels, columns]
    path: Path
    offset: int
    stored_type: WeightType
    type: WeightType  # what read() gives
    adjacent_rope_head: int = 0  # the head size, if the file keeps rotated pairs adjacent

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self.type, self.shape)

    def as_stored(self) -> "Tensor":
        return replace(self, type=self.stored_type)

    def slabs(self) -> Iterator[range]:
        """Runs of rows for read(). Each holds whole heads, and whole panels of a packed matrix."""
        rows, unit = self.shape[0], math.lcm(64, self.adjacent_rope_head or 1)
        step = max(1, _SLAB_WEIGHTS // (unit * math.prod(self.shape[1:]))) * unit
        return (range(start, min(start + step, rows)) for start in range(0, rows, step))

    def read(self, rows: range) -> Bytes:
        """[len(rows), bytes in a row]. A vector's rows are its elements."""
        row_bytes = tensor_bytes(self.stored_type, self.shape[1:])
        data = np.empty((len(rows), row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + rows.start * row_bytes)
                if file.readinto(data.data) != data.size:
                    raise ModelError(f"{self.path} was cut off while it was being read. Download it again.")
        except OSError as error:
            raise ModelError(f"Cannot read {self.path}: {error.strerror}.") from None
        if self.adjacent_rope_head:
            data = swap_rope_layout(data, self.adjacent_rope_head, to_halves=True)
        if self.type == self.stored_type:
            return data
        try:
            return _encode(_decode(data, self.stored_type), self.type)
        except (ValueError, FloatingPointError) as error:
            raise ModelError(f"{self.name} in {self.path} cannot become {self.type.name}: {error}.") from None

    def floats(self) -> Floats:
        return _decode(self.read(range(self.shape[0])), self.type).reshape(self.shape)
