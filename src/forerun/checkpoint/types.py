"""The ways in which weights are encoded, and conversions between them and floats."""

import math
from enum import IntEnum
from typing import TypeAlias

import gguf
import numpy as np
from gguf import GGMLQuantizationType as WeightType
from numpy.typing import NDArray

from forerun import _native

__all__ = ["FLOAT_TYPES", "Bytes", "Floats", "OwnType", "TensorType", "WeightType", "block_of", "tensor_bytes"]

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]

FLOAT_TYPES = (WeightType.F32, WeightType.F16, WeightType.BF16)


class OwnType(IntEnum):
    """What GGUF has no type for. csrc/kernels/formats.h has the layout of their blocks."""

    FP8 = 1000
    MLX4 = 1001
    MLX4_G32 = 1002
    MLX5 = 1003
    MLX6 = 1004
    MLX8 = 1005
    F8_E4M3 = 1100  # bare bytes, before they meet their scales


TensorType: TypeAlias = WeightType | OwnType

_OWN_BLOCKS = {
    OwnType.FP8: (32, 36),
    OwnType.MLX4: (64, 36),
    OwnType.MLX4_G32: (32, 20),
    OwnType.MLX5: (32, 24),
    OwnType.MLX6: (32, 28),
    OwnType.MLX8: (32, 36),
    OwnType.F8_E4M3: (1, 1),
}


def block_of(tensor_type: TensorType) -> tuple[int, int]:
    """The weights and the bytes in one block."""
    return _OWN_BLOCKS[tensor_type] if isinstance(tensor_type, OwnType) else gguf.GGML_QUANT_SIZES[tensor_type]


def tensor_bytes(tensor_type: TensorType, shape: tuple[int, ...]) -> int:
    block_weights, block_bytes = block_of(tensor_type)
    return math.prod(shape) // block_weights * block_bytes


def decode(data: Bytes, tensor_type: TensorType) -> Floats:
    """Raises NotImplementedError for a type that does not hold weights by itself."""
    if tensor_type == WeightType.BF16:  # several times faster than the general path
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if isinstance(tensor_type, OwnType):
        raise NotImplementedError(tensor_type.name)
    return gguf.quants.dequantize(data, tensor_type)


def encode(values: Floats, tensor_type: TensorType) -> Bytes:
    """Raises ValueError or FloatingPointError for values that the type cannot hold."""
    if tensor_type in FLOAT_TYPES:
        with np.errstate(over="raise"):
            return gguf.quants.quantize(values, WeightType(tensor_type)).view(np.uint8)
    out = np.empty(tensor_bytes(tensor_type, values.shape), np.uint8)
    _native.quantize(tensor_type, values, out)
    return out
