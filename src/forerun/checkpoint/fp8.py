"""FP8 checkpoints: matrices of E4M3 bytes, beside a scale for each block, row or matrix."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from forerun.checkpoint.tensor import Source, Tensor
from forerun.checkpoint.types import Bytes, Floats, OwnType, WeightType, block_of
from forerun.errors import ModelError

# Scales for rounding activations and caches to FP8, which we do not do.
_UNUSED = re.compile(r".*\.(input|activation|k|v|kv)_scale")


def _e4m3_values() -> Floats:
    byte = np.arange(256)
    exponent, mantissa = byte >> 3 & 15, (byte & 7) / 8
    magnitude = np.where(exponent, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa * 2.0**-6)
    return np.where(byte >> 7, -magnitude, magnitude).astype(np.float32)


_VALUES = _e4m3_values()


class _Scaled(Source):
    def __init__(self, weight: Tensor, scales: Tensor, block: tuple[int, int]) -> None:
        self._height, self._columns = weight.shape[-2:]
        self._weight, self._scales, self._block = (
            weight.reshaped(math.prod(weight.shape[:-1]), self._columns),
            scales,
            block,
        )
        self._run = block_of(OwnType.FP8)[0]
        fits = self._columns % self._run == 0 and block[1] % self._run == 0
        self.type = OwnType.FP8 if fits else WeightType.F32

    def _bytes_and_scales(self, start: int, stop: int, step: int) -> tuple[Bytes, Floats]:
        """The scale of every `step`th column."""
        rows = range(start // self._columns, stop // self._columns)
        data = self._weight.read(rows)
        if (data | 0x80).max() == 0xFF:
            raise ModelError(f"{self._weight.path} is damaged: {self._weight.name} holds NaN. Download it again.")
        matrix, row = np.divmod(rows, self._height)
        scale_rows = matrix * -(-self._height // self._block[0]) + row // self._block[0]
        scales = self._scales.reordered(scale_rows).floats()
        return data, scales[:, np.arange(0, self._columns, step) // self._block[1]]

    def read(self, start: int, stop: int) -> Bytes:
        if self.type != OwnType.FP8:
            return self.floats(start, stop).view(np.uint8)
        data, scales = self._bytes_and_scales(start, stop, self._run)
        return np.hstack([scales.ravel().view(np.uint8).reshape(-1, 4), data.reshape(-1, self._run)]).ravel()

    def floats(self, start: int, stop: int) -> Floats:
        data, scales = self._bytes_and_scales(start, stop, 1)
        return (_VALUES[data] * scales).ravel()


def _with_scales(weight: Tensor, scales: Tensor, stated_block: Any) -> Tensor:
    *stack, height, width = weight.shape
    valid = (
        isinstance(stated_block, list)
        and len(stated_block) == 2
        and all(type(n) is int and n > 0 for n in stated_block)
    )
    for block in ((stated_block[0], stated_block[1]) if valid else (128, 128), (1, width), (height, width)):
        grid = (math.prod(stack) * -(-height // block[0]), -(-width // block[1]))
        if math.prod(grid) == math.prod(scales.shape) and (len(scales.shape) < 2 or scales.shape[-1] == grid[1]):
            source = _Scaled(weight, scales.reshaped(*grid), block)
            return replace(weight, source=source, type=source.type)
    raise ModelError(
        f"{scales.path} does not match its config: {scales.name} is {list(scales.shape)}, which does not cover "
        f"{list(weight.shape)} in blocks of {stated_block!r:.40}."
    )


def join_fp8_scales(tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
    joined = {name: tensor for name, tensor in tensors.items() if not _UNUSED.fullmatch(name)}
    for name, weight in tensors.items():
        if weight.type == OwnType.F8_E4M3 and len(weight.shape) > 1:
            # Despite its name, the first multiplies too.
            if not (scales := joined.pop(f"{name}_scale_inv", None) or joined.pop(f"{name}_scale", None)):
                raise ModelError(f"{weight.path} stores {name} as FP8, but {name}_scale_inv is missing.")
            joined[name] = _with_scales(weight, scales, settings.get("weight_block_size"))
    return joined
