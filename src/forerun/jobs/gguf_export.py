"""A model's settings and tensors, as llama.cpp expects them in a file of its architecture."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from forerun.checkpoint import gguf_names, gguf_settings
from forerun.checkpoint.experts import SINGLE_EXPERT
from forerun.checkpoint.gguf_layout import GgufLayout
from forerun.checkpoint.gguf_writer import TensorToWrite
from forerun.checkpoint.pipeline import as_gguf
from forerun.checkpoint.quantize import needs_floats
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import Bytes, WeightType, encode, tensor_bytes
from forerun.models.config import DecoderConfig
from forerun.models.encoder import Encoder
from forerun.models.model_spec import ModelSpec
from forerun.text.frame import Frame
from forerun.text.gguf_tokenizer import to_metadata


def tokenizer(spec: ModelSpec) -> dict[str, Any]:
    if (metadata := spec.checkpoint.gguf_metadata) is None:
        return to_metadata(spec.tokenizer, spec.network.config.vocab_size, spec.checkpoint.name)
    return {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}


def settings(config: DecoderConfig, layout: GgufLayout, head_layers: int = 0) -> dict[str, Any]:
    values = dict(vars(config))
    for part in filter(is_dataclass, vars(config).values()):
        values |= vars(part)
    keys = {key: values[ours] for key, ours in gguf_settings.settings_of(layout).items() if ours in values}
    keys |= config.gguf_settings(head_layers)
    if head_layers:
        keys |= {"block_count": config.num_hidden_layers + head_layers, "nextn_predict_layers": head_layers}
    return under_architecture(keys, layout)


def under_architecture(keys: Mapping[str, Any], layout: GgufLayout) -> dict[str, Any]:
    return {f"{layout.architecture}.{key}": value for key, value in keys.items()}


def _in_gguf_layout(tensor: Tensor, config: DecoderConfig, layout: GgufLayout) -> Tensor:
    if needs_floats(tensor):
        tensor = replace(tensor, type=WeightType.F32)
    if tensor.name.endswith(".shared_expert_gate.weight"):
        return tensor.reshaped(config.hidden_size)
    return gguf_names.swap_rope_layout(config.gguf_tensor(tensor), layout, config.head_dim, to_halves=False)


def _read(parts: Sequence[Tensor]) -> Bytes:
    first = parts[0]
    data = np.empty((len(parts), first.shape[0], tensor_bytes(first.type, first.shape[1:])), np.uint8)
    for rows, part in zip(data, parts, strict=True):
        for slab in part.slabs():
            rows[slab.start : slab.stop] = replace(part, type=first.type).read(slab)
    return data


def to_write(tensors: Sequence[Tensor], config: DecoderConfig, layout: GgufLayout) -> list[TensorToWrite]:
    stacks: dict[str, list[Tensor]] = {}  # a layer's experts become one tensor
    for tensor in tensors:
        stacks.setdefault(SINGLE_EXPERT.sub(r"\1.\2", tensor.name), []).append(_in_gguf_layout(tensor, config, layout))
    written = []
    for name, parts in stacks.items():
        shape = parts[0].shape if name == parts[0].name else (len(parts), *parts[0].shape)
        theirs = gguf_names.to_gguf_name(layout, name, config.num_hidden_layers)
        written.append(TensorToWrite(theirs, shape, WeightType(parts[0].type), partial(_read, parts)))
    return written


def tensors(spec: ModelSpec, layout: GgufLayout) -> list[TensorToWrite]:
    config = spec.network.config
    written = to_write(spec.tensors, config, layout)
    tables = config.rope_tables()
    for name, setting in gguf_names.ROPE_TABLES.items():
        if setting in tables:
            divisors = np.array(tables[setting], np.float32)
            written.append(
                TensorToWrite(name, divisors.shape, WeightType.F32, partial(encode, divisors, WeightType.F32))
            )
    return written


def pipeline(spec: ModelSpec, layout: GgufLayout) -> tuple[dict[str, Any], list[TensorToWrite]]:
    """What an embedding or reranking model has beside its network."""
    assert spec.checkpoint.pipeline
    keys, layers = as_gguf(spec.checkpoint.pipeline, layout.architecture, spec.checkpoint.name)
    frame = Frame.of(spec.tokenizer)
    if max(len(frame.before), len(frame.after)) > 1:
        raise spec.network.config.not_in_gguf("puts several tokens at one end of a text")
    own: dict[str, Any] = {"add_bos_token": bool(frame.before), "add_eos_token": bool(frame.after)}
    own |= dict(zip(["bos_token_id"], frame.before, strict=False))
    own |= {key: token for token in frame.after for key in ("eos_token_id", "seperator_token_id")}
    if isinstance(spec.network, Encoder):
        own |= {"token_type_count": spec.network.embed_types.shape[0], "add_sep_token": len(frame.between) > 1}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    floats = (replace(tensor, type=WeightType.F32) for tensor in layers)
    return keys, [TensorToWrite(t.name, t.shape, WeightType.F32, partial(_read, [t])) for t in floats]
