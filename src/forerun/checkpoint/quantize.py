"""Chooses the type in which each tensor is held. Tensor.read() does the converting."""

import functools
import re
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from forerun import _native
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.gguf_names import DECISION_HEAD
from forerun.checkpoint.mtp import stored_name, unusable_head
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import FLOAT_TYPES, OwnType, TensorType, WeightType, block_of, decode
from forerun.errors import ForerunWarning, ModelError
from forerun.system import format_bytes

_NATIVE_TYPES = frozenset(_native.weight_types())
_K_MIXES = {"q4_k_m": WeightType.Q4_K, "q5_k_m": WeightType.Q5_K, "q6_k": WeightType.Q6_K}
# For a matrix whose width is no multiple of 256.
_FOR_OTHER_WIDTHS = {
    WeightType.Q4_K: WeightType.Q5_0,
    WeightType.Q5_K: WeightType.Q5_1,
    WeightType.Q6_K: WeightType.Q8_0,
}
_SENSITIVE = re.compile(r"model\.layers\.(\d{1,9})\..*\.(v_proj|unembed_out|down_proj)\.weight")
_EMBEDDINGS = ("model.embed_tokens.weight", "model.embed_tokens_per_layer.weight")
# Few bits in these cost more quality than anywhere else.
_KEPT_AT_8_BITS = (
    *_EMBEDDINGS,
    "model.per_layer_model_projection.weight",
    "lm_head.weight",
    ".in_proj_a.weight",
    ".in_proj_b.weight",
    ".in_proj_ba.weight",
)
# In a router or an indexer, a small error changes what is chosen.
_KEPT_AS_FLOATS = (
    ".mlp.gate.weight",
    ".router.proj.weight",
    ".weights_proj.weight",
    ".bias",
    ".shared_expert_gate.weight",
    ".conv1d.weight",
    "token_types.weight",
    ".embed_types.weight",
    ".embed_positions.weight",
    ".scorer_out.weight",
    ".base_kernel",
    "confidence_head.proj.weight",
)


def needs_floats(tensor: Tensor) -> bool:
    return len(tensor.shape) < 2 or tensor.name.endswith(_KEPT_AS_FLOATS)


def _kept_at_8_bits(tensor: Tensor) -> bool:
    return tensor.name.endswith(_KEPT_AT_8_BITS) or tensor.name.startswith(DECISION_HEAD)


def _all_tensors(checkpoint: Checkpoint) -> list[Tensor]:
    return [*checkpoint.tensors.values(), *checkpoint.head.tensors.values()]


def _retyped(checkpoint: Checkpoint, type_of: Callable[[Tensor], TensorType]) -> Checkpoint:
    def retype(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        types = {name: type_of(tensor) for name, tensor in tensors.items()}
        return {name: t if types[name] == t.type else replace(t, type=types[name]) for name, t in tensors.items()}

    return checkpoint.with_tensors(retype)


def _has_own_blocks(tensor: Tensor) -> bool:
    return isinstance(tensor.type, OwnType) and tensor.type in _NATIVE_TYPES


def _is_a_layer_with_more_bits(index: int, layers: int) -> bool:
    """The first and the last eighth, and every third between them."""
    eighth = layers // 8
    return index < eighth or index >= 7 * layers // 8 or (index - eighth) % 3 == 2


def _in_k_mix(tensor: Tensor, quant: str, checkpoint: Checkpoint) -> WeightType:
    """As llama-quantize mixes them."""
    layers = checkpoint.config.get("num_hidden_layers")
    sensitive = _SENSITIVE.fullmatch(tensor.name)
    has_more_bits = sensitive and type(layers) is int and _is_a_layer_with_more_bits(int(sensitive[1]), layers)
    is_tied = checkpoint.config.get("tie_word_embeddings") or "lm_head.weight" not in checkpoint.tensors
    if has_more_bits or tensor.name == "lm_head.weight" or (tensor.name == _EMBEDDINGS[0] and is_tied):
        wanted = WeightType.Q6_K
    elif _kept_at_8_bits(tensor) and tensor.name not in _EMBEDDINGS:
        return WeightType.Q8_0
    else:
        wanted = _K_MIXES[quant]
    return _FOR_OTHER_WIDTHS[wanted] if tensor.shape[-1] % block_of(wanted)[0] else wanted


def _wanted_type(tensor: Tensor, quant: str, checkpoint: Checkpoint) -> WeightType:
    if quant in _K_MIXES:
        return _in_k_mix(tensor, quant, checkpoint)
    wanted = WeightType[quant.upper()]
    is_kept = wanted not in FLOAT_TYPES and wanted != tensor.type and _kept_at_8_bits(tensor)
    return WeightType.Q8_0 if is_kept else wanted


def _quantized_type(tensor: Tensor, quant: str | None, checkpoint: Checkpoint, again: bool) -> TensorType:
    if needs_floats(tensor):
        return WeightType.F32 if _has_own_blocks(tensor) else tensor.type
    if quant is None:
        return tensor.type
    wanted = _wanted_type(tensor, quant, checkpoint)
    converts = tensor.type in FLOAT_TYPES or _has_own_blocks(tensor) or (again and _can_decode(tensor.type))
    return wanted if converts and tensor.shape[-1] % block_of(wanted)[0] == 0 else tensor.type


def _missed(tensor: Tensor, quant: str, checkpoint: Checkpoint) -> bool:
    is_exempt = needs_floats(tensor) or _kept_at_8_bits(tensor)
    return not is_exempt and tensor.type != _wanted_type(tensor, quant, checkpoint)


def _is_rounded_again(before: Tensor, after: Tensor) -> bool:
    is_quantised = isinstance(before.type, WeightType) and before.type not in FLOAT_TYPES
    return is_quantised and after.type != before.type and after.type not in FLOAT_TYPES and not _kept_at_8_bits(before)


def has_kernels(tensor: Tensor) -> bool:
    return tensor.type in _NATIVE_TYPES


def quantized(checkpoint: Checkpoint, quant: str | None, *, again: bool = False) -> Checkpoint:
    """Applies to float, FP8 and MLX matrices whose rows are whole blocks, and with `again` to GGUF's types too."""
    return _retyped(checkpoint, lambda tensor: _quantized_type(tensor, quant, checkpoint, again))


def with_quant(checkpoint: Checkpoint, quant: str | None, *, again: bool = False) -> Checkpoint:
    """As quantized(), with a warning if that does harm or nothing."""
    converted = quantized(checkpoint, quant, again=again)
    if quant is None:
        return converted
    before, after = _all_tensors(checkpoint), _all_tensors(converted)
    if any(map(_is_rounded_again, before, after)):
        warnings.warn(
            f"{checkpoint.name} is quantised already, so quant={quant} rounds its weights a second time. "
            "Starting from the float weights gives a better model.",
            ForerunWarning,
            stacklevel=2,
        )
    elif before == after and any(_missed(tensor, quant, checkpoint) for tensor in after):
        why = (
            "their width is no multiple of 32"
            if again
            else "they are already quantised, or their width is no multiple of 32"
        )
        warnings.warn(
            f"quant={quant} does not apply to the matrices of {checkpoint.name}: {why}. They stay as they are.",
            ForerunWarning,
            stacklevel=2,
        )
    return converted


def with_gguf_types(checkpoint: Checkpoint) -> Checkpoint:
    """What GGUF has no type for becomes Q8_0."""
    return _retyped(checkpoint, lambda tensor: WeightType.Q8_0 if _has_own_blocks(tensor) else tensor.type)


@functools.cache
def _can_decode(tensor_type: TensorType) -> bool:
    try:
        decode(np.zeros((1, block_of(tensor_type)[1]), np.uint8), tensor_type)
    except NotImplementedError:
        return False
    return True


def with_native_types(checkpoint: Checkpoint) -> Checkpoint:
    """Types that have no kernel become Q8_0, which adds little to their own error."""
    for name, tensor in checkpoint.head.tensors.items():
        if tensor.type not in _NATIVE_TYPES and not _can_decode(tensor.type):
            reason = f"it stores {stored_name(name, checkpoint.head.finding)} as {tensor.type.name}, not as weights"
            return with_native_types(replace(checkpoint, head=unusable_head(reason)))
    foreign = [tensor for tensor in _all_tensors(checkpoint) if tensor.type not in _NATIVE_TYPES]
    if not foreign:
        return checkpoint
    for tensor_type, name in {tensor.type: tensor.name for tensor in foreign}.items():
        if not _can_decode(tensor_type):
            raise ModelError(
                f"{checkpoint.name} stores {name} as {tensor_type.name}, which cannot be decoded. "
                "Use a Q4_K_M, Q4_0 or Q8_0 file."
            )
    extra = sum(replace(tensor, type=WeightType.Q8_0).nbytes - tensor.nbytes for tensor in foreign)
    warnings.warn(
        f"{checkpoint.name} has {len(foreign)} of its tensors in "
        f"{', '.join(sorted({tensor.type.name for tensor in foreign}))}, for which Forerun has no kernels. "
        f"They are converted to Q8_0, which takes {format_bytes(max(extra, 0))} more memory.",
        ForerunWarning,
        stacklevel=2,
    )
    return _retyped(checkpoint, lambda tensor: tensor.type if tensor.type in _NATIVE_TYPES else WeightType.Q8_0)
