"""Chooses the type in which each tensor is held. Tensor.read() does the converting."""

import warnings
from dataclasses import replace

import gguf
import numpy as np

from forerun import _native
from forerun.checkpoint.source import Checkpoint
from forerun.checkpoint.tensor import FLOAT_TYPES, Tensor, WeightType
from forerun.errors import ForerunWarning, ModelError
from forerun.system import format_bytes

_NATIVE_TYPES = frozenset(map(WeightType, _native.weight_types()))
# Few bits in these cost more quality than anywhere else.
_KEPT_AT_8_BITS = ("model.embed_tokens.weight", "lm_head.weight")


def needs_floats(tensor: Tensor) -> bool:
    """Vectors, and routers, where a small error changes which experts run."""
    return len(tensor.shape) < 2 or tensor.name.endswith(".mlp.gate.weight")


def _quantized_type(tensor: Tensor, wanted: WeightType) -> WeightType:
    if needs_floats(tensor) or tensor.type not in FLOAT_TYPES:
        return tensor.type
    if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return tensor.type
    return WeightType.Q8_0 if wanted not in FLOAT_TYPES and tensor.name in _KEPT_AT_8_BITS else wanted


def _retyped(checkpoint: Checkpoint, types: dict[str, WeightType]) -> Checkpoint:
    tensors = {name: replace(tensor, type=types.get(name, tensor.type)) for name, tensor in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors)


def with_quant(checkpoint: Checkpoint, quant: str | None) -> Checkpoint:
    """Applies to float matrices whose rows are whole blocks."""
    if quant is None:
        return checkpoint
    wanted = WeightType[quant.upper()]
    types = {name: _quantized_type(tensor, wanted) for name, tensor in checkpoint.tensors.items()}
    if types and wanted not in types.values():
        warnings.warn(
            f"quant={quant} does not apply to {checkpoint.name}: its matrices are already quantised, or their width "
            "is no multiple of 32. They stay as they are.",
            ForerunWarning,
            stacklevel=2,
        )
    return _retyped(checkpoint, types)


def _can_decode(weight_type: WeightType) -> bool:
    try:
        gguf.quants.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[weight_type][1]), np.uint8), weight_type)
    except NotImplementedError:
        return False
    return True


def with_native_types(checkpoint: Checkpoint) -> Checkpoint:
    """Types that have no kernel become Q8_0, which adds little to their own error."""
    foreign = [tensor for tensor in checkpoint.tensors.values() if tensor.type not in _NATIVE_TYPES]
    if not foreign:
        return checkpoint
    for weight_type, name in {tensor.type: tensor.name for tensor in foreign}.items():
        if not _can_decode(weight_type):
            raise ModelError(
                f"{checkpoint.name} stores {name} as {weight_type.name}, which cannot be decoded. "
                "Use a Q4_K_M, Q4_0 or Q8_0 file."
            )
    converted = _retyped(checkpoint, {tensor.name: WeightType.Q8_0 for tensor in foreign})
    extra = sum(converted.tensors[tensor.name].nbytes - tensor.nbytes for tensor in foreign)
    warnings.warn(
        f"{checkpoint.name} has {len(foreign)} of its tensors in "
        f"{', '.join(sorted({tensor.type.name for tensor in foreign}))}, for which Forerun has no kernels. "
        f"They are converted to Q8_0, which takes {format_bytes(max(extra, 0))} more memory.",
        ForerunWarning,
        stacklevel=2,
    )
    return converted
