"""Writes a model as one GGUF file that llama.cpp loads."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from forerun.backends.ops import Progress
from forerun.checkpoint import gguf_names
from forerun.checkpoint.gguf_writer import TensorToWrite, write_gguf
from forerun.checkpoint.tensor import Bytes, Tensor, WeightType, swap_rope_layout, tensor_bytes
from forerun.errors import ArgumentError
from forerun.runner.blueprint import Blueprint
from forerun.text.gguf_tokenizer import to_metadata


def _metadata(blueprint: Blueprint) -> dict[str, Any]:
    config, checkpoint = blueprint.network.config, blueprint.checkpoint
    values = {**vars(config), "rope_theta": config.rope.theta}
    settings = {key: values[ours] for key, ours in gguf_names.SETTINGS.items()}
    settings |= dict.fromkeys(gguf_names.HEAD_DIM_ECHOES, config.head_dim)
    if config.rope.linear_factor != 1:
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": config.rope.linear_factor}
    metadata = {f"{config.model_type}.{key}": value for key, value in settings.items()}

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


def _read(tensor: Tensor, adjacent_rope_head: int) -> Bytes:
    if len(tensor.shape) == 1:
        rows = tensor.floats().view(np.uint8).reshape(-1, 4)
    else:
        rows = np.empty((tensor.shape[0], tensor_bytes(tensor.type, tensor.shape[1:])), np.uint8)
        for slab in tensor.slabs():
            rows[slab.start : slab.stop] = tensor.read(slab)
    return swap_rope_layout(rows, adjacent_rope_head, to_halves=False) if adjacent_rope_head else rows


def _tensors(blueprint: Blueprint) -> list[TensorToWrite]:
    network, config = blueprint.network, blueprint.network.config
    tensors = []
    for tensor in network.tensors:
        head = config.head_dim if gguf_names.has_adjacent_rope(config.model_type, tensor.name) else 0
        weight_type = WeightType.F32 if len(tensor.shape) == 1 else tensor.type  # llama.cpp's vectors are F32
        name = gguf_names.to_gguf_name(tensor.name)
        tensors.append(TensorToWrite(name, tensor.shape, weight_type, partial(_read, tensor, head)))
    if (divisors := config.rope.llama3_divisors(config.head_dim)) is not None:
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
    write_gguf(out, blueprint.network.config.model_type, _metadata(blueprint), _tensors(blueprint), on_progress)
