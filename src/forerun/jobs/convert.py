"""Writes a model as one GGUF file that llama.cpp loads."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from forerun.backends.ops import Progress
from forerun.checkpoint import gguf_names
from forerun.checkpoint.experts import SINGLE_EXPERT
from forerun.checkpoint.gguf_writer import TensorToWrite, write_gguf
from forerun.checkpoint.quantize import needs_floats
from forerun.checkpoint.tensor import Bytes, Tensor, WeightType, swap_rope_layout, tensor_bytes
from forerun.errors import ArgumentError, ModelError
from forerun.models.config import DecoderConfig
from forerun.runner.blueprint import Blueprint
from forerun.text.gguf_tokenizer import to_metadata


def _settings(config: DecoderConfig, architecture: str, source: str) -> dict[str, Any]:
    values = {**vars(config), "rope_theta": config.rope.theta}
    settings = {key: values[ours] for key, ours in gguf_names.SETTINGS.items()}
    settings |= {"attention.value_length": config.head_dim, "rope.dimension_count": config.rotary_dim}
    if config.rope.linear_factor != 1:
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": config.rope.linear_factor}
    if moe := config.experts:
        settings |= {key: getattr(moe, ours) for key, ours in gguf_names.EXPERT_SETTINGS[architecture].items()}
        if moe.sigmoid:
            settings["expert_gating_func"] = gguf_names.SIGMOID_GATING
        if settings.get("expert_weights_norm", True) != moe.norm_topk_prob:
            raise ModelError(
                f"{source} turns norm_topk_prob off, which GGUF cannot say. It still runs from its folder."
            )
    return settings


def _metadata(blueprint: Blueprint, architecture: str) -> dict[str, Any]:
    config, checkpoint = blueprint.network.config, blueprint.checkpoint
    metadata = {
        f"{architecture}.{key}": value for key, value in _settings(config, architecture, checkpoint.name).items()
    }
    main_type = blueprint.matrix_types[0].name
    metadata["general.name"] = Path(checkpoint.name).name.removesuffix(".gguf") or checkpoint.path.resolve().name
    metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    for file_type in (f"ALL_{main_type}", f"MOSTLY_{main_type}", f"MOSTLY_{main_type}_M"):
        if file_type in gguf.LlamaFileType.__members__:
            metadata["general.file_type"] = int(gguf.LlamaFileType[file_type])
    defaults = blueprint.sampling_defaults()
    metadata |= {key: max(defaults[ours], 0) for key, ours in gguf_names.SAMPLING.items() if ours in defaults}
    if checkpoint.gguf_metadata is None:
        return metadata | to_metadata(blueprint.tokenizer, config.vocab_size, checkpoint.name)
    return metadata | {key: value for key, value in checkpoint.gguf_metadata.items() if key.startswith("tokenizer.")}


def _read(parts: Sequence[Tensor], adjacent_rope_head: int) -> Bytes:
    first = parts[0]
    data = np.empty((len(parts), first.shape[0], tensor_bytes(first.type, first.shape[1:])), np.uint8)
    for rows, part in zip(data, parts, strict=True):
        for slab in part.slabs():
            rows[slab.start : slab.stop] = part.read(slab)
    return swap_rope_layout(data[0], adjacent_rope_head, to_halves=False) if adjacent_rope_head else data


def _tensors(blueprint: Blueprint, architecture: str) -> list[TensorToWrite]:
    config = blueprint.network.config
    stacks: dict[str, list[Tensor]] = {}  # a layer's experts become one tensor
    for tensor in blueprint.network.tensors:
        parts = stacks.setdefault(SINGLE_EXPERT.sub(r"\1.\2", tensor.name), [])
        parts.append(replace(tensor, type=WeightType.F32 if needs_floats(tensor) else (parts or [tensor])[0].type))
    tensors = []
    for name, parts in stacks.items():
        head = config.head_dim if gguf_names.has_adjacent_rope(architecture, name) else 0
        shape = parts[0].shape if name == parts[0].name else (len(parts), *parts[0].shape)
        read = partial(_read, parts, head)
        tensors.append(TensorToWrite(gguf_names.to_gguf_name(architecture, name), shape, parts[0].type, read))
    if (divisors := config.rope.llama3_divisors(config.rotary_dim)) is not None:
        data = divisors.view(np.uint8)
        tensors.append(TensorToWrite(gguf_names.ROPE_FACTORS, divisors.shape, WeightType.F32, lambda: data))
    return tensors


def convert(
    model: str | os.PathLike[str],
    out: Path,
    quant: str | None = None,
    *,
    overwrite: bool = False,
    on_progress: Progress = lambda done, total: None,
) -> None:
    if out.is_dir():
        raise ArgumentError(f"{out} is a folder. Name the file to write, such as {out / 'model.gguf'}.")
    if not out.parent.is_dir():
        raise ArgumentError(f"The folder {out.parent} does not exist. Create it first.")
    if out.exists() and not (overwrite and out.is_file()):
        raise ArgumentError(f"{out} already exists. Name another file, or pass --force to replace it.")
    blueprint = Blueprint.open(model, quant, to_run=False)
    if out.exists() and any(out.samefile(tensor.path) for tensor in blueprint.network.tensors):
        raise ArgumentError(f"{out} is the model being converted. Name another file.")
    family = blueprint.network.config.model_type
    architecture = gguf_names.ARCHITECTURES.get(family, family)
    write_gguf(out, architecture, _metadata(blueprint, architecture), _tensors(blueprint, architecture), on_progress)
