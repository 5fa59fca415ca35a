"""Merges a LoRA adapter into a model's tensors, as they are read."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from forerun.checkpoint.adapter import read_adapter
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.experts import SINGLE_EXPERT
from forerun.checkpoint.tensor import Source, Tensor
from forerun.checkpoint.types import FLOAT_TYPES, Bytes, Floats, TensorType, WeightType, block_of, encode
from forerun.errors import ModelError
from forerun.models.families import build_network, family_of

DIGESTS = "lora_digests"  # in the config, which prompt caches and packed weights are keyed by
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(eq=False)
class _Sum(Source):
    base: Tensor
    change: Tensor
    type: TensorType

    def floats(self, start: int, stop: int) -> Floats:
        rows = range(start // self.base.shape[1], stop // self.base.shape[1])
        return (self.base.floats(rows) + self.change.floats(rows)).ravel()

    def read(self, start: int, stop: int) -> Bytes:
        return encode(self.floats(start, stop), self.type)


def _finer_type(base: Tensor) -> TensorType:
    """In the weights' own type, a change of under half a step would be rounded away."""
    if base.type == WeightType.F32:
        return base.type
    weights, size = block_of(base.type)
    return WeightType.F16 if base.type in FLOAT_TYPES or size >= weights else WeightType.Q8_0


def _merged(base: Tensor, change: Tensor) -> Tensor:
    matrix, added = (each.reshaped(math.prod(each.shape[:-1]), each.shape[-1]) for each in (base, change))
    finer = _finer_type(base)
    return Tensor(base.name, base.shape, base.path, _Sum(matrix, added, finer), finer)


def _stack_of(name: str) -> tuple[str, ...] | None:
    match = SINGLE_EXPERT.fullmatch(name)
    return match.groups() if match else None


def _with_even_experts(tensors: Mapping[str, Tensor], trained: Iterable[str]) -> dict[str, Tensor]:
    """A layer's experts need one type for each projection, though an adapter may change only some of them."""
    types = {stack: tensors[name].type for name in trained if (stack := _stack_of(name))}
    even = dict(tensors)
    for name, tensor in tensors.items():
        if (stack := _stack_of(name)) in types:
            even[name] = replace(tensor, type=types[stack])
    return even


def with_lora(checkpoint: Checkpoint, name: str | os.PathLike[str]) -> Checkpoint:
    family, config = family_of(checkpoint.config, checkpoint.name), build_network(checkpoint).config
    sizes = {key: getattr(config, key) for key in ("head_dim", "num_key_value_heads")}
    adapter = read_adapter(name, family.gguf, replace(checkpoint, config=sizes | checkpoint.config))
    changes, replacements = (family.fix_up(each).tensors for each in (adapter.changes, adapter.replacements))
    trained = changes | replacements

    tensors = dict(checkpoint.tensors)
    if trained.keys() & {_EMBEDDING, _HEAD}:  # an adapter changes one use of a tied table
        tensors.setdefault(_HEAD, tensors[_EMBEDDING].renamed(_HEAD))
    in_one_format = (adapter.changes.gguf_metadata is None) == (checkpoint.gguf_metadata is None)
    for key, tensor in [*changes.items(), *replacements.items()]:
        if key not in tensors or tensors[key].shape != tensor.shape:
            has = f"it as {list(tensors[key].shape)}" if key in tensors else "no such tensor"
            raise ModelError(
                f"{name} does not fit {checkpoint.name}: it has {key} as {list(tensor.shape)}, "
                f"and the model has {has}. Use the model that the adapter was trained on."
            )
        if ".linear_attn." in key and not in_one_format:
            raise ModelError(
                f"{name} changes DeltaNet layers, whose heads GGUF may order differently. "
                "Use a GGUF adapter with a GGUF model, or a PEFT adapter with safetensors."
            )
    tensors |= replacements
    tensors |= {key: _merged(tensors[key], change) for key, change in changes.items()}
    digests = [*checkpoint.config.get(DIGESTS, []), adapter.digest]
    return replace(
        checkpoint, config=checkpoint.config | {DIGESTS: digests}, tensors=_with_even_experts(tensors, trained)
    )
