"""Writes a model as one GGUF file that llama.cpp loads."""

import os
from pathlib import Path
from typing import Any

import gguf

from forerun.backends.ops import Progress
from forerun.checkpoint.adapter import adapter_files
from forerun.checkpoint.gguf_layout import GgufLayout
from forerun.checkpoint.gguf_settings import SAMPLING
from forerun.checkpoint.gguf_writer import write_gguf
from forerun.checkpoint.source import parse_name
from forerun.errors import ArgumentError
from forerun.jobs import gguf_export
from forerun.jobs.clef_template import template_metadata
from forerun.models import clef_files
from forerun.models.clef import ClefHead
from forerun.models.model_spec import ModelSpec
from forerun.models.mtp import MtpHead


def _metadata(spec: ModelSpec, layout: GgufLayout, quant: str | None) -> dict[str, Any]:
    checkpoint = spec.checkpoint
    head = spec.auxiliary(MtpHead)
    metadata = gguf_export.settings(spec.network.config, layout, len(head.layers) if head else 0)
    metadata["general.name"] = Path(checkpoint.name).name.removesuffix(".gguf") or checkpoint.path.resolve().name
    metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    commonest = spec.matrix_types[0].name
    main_type = quant.upper() if quant and quant.upper().startswith(commonest) else commonest
    for file_type in (f"ALL_{main_type}", f"MOSTLY_{main_type}", f"MOSTLY_{main_type}_M"):
        if file_type in gguf.LlamaFileType.__members__:
            metadata["general.file_type"] = int(gguf.LlamaFileType[file_type])
    if spec.auxiliary(ClefHead):
        metadata |= gguf_export.under_architecture(clef_files.gguf_settings(checkpoint.config), layout)
        metadata |= template_metadata()
    defaults = spec.sampling_defaults()
    metadata |= {key: max(defaults[ours], 0) for key, ours in SAMPLING.items() if ours in defaults}
    return metadata | gguf_export.tokenizer(spec)


def check_output(out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise ArgumentError(f"{out} is a folder. Name the file to write, such as {out / 'model.gguf'}.")
    if not out.parent.is_dir():
        raise ArgumentError(f"The folder {out.parent} does not exist. Create it first.")
    if out.exists() and not (overwrite and out.is_file()):
        raise ArgumentError(f"{out} already exists. Name another file, or pass --force to replace it.")


def convert(
    model: str | os.PathLike[str],
    out: Path,
    quant: str | None = None,
    *,
    lora: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    on_progress: Progress = lambda done, total: None,
) -> None:
    check_output(out, overwrite)
    spec = ModelSpec.open(model, quant, lora=lora, to_run=False)
    if out.exists() and any(out.samefile(tensor.path) for tensor in spec.tensors):
        raise ArgumentError(f"{out} is the model being converted. Name another file.")
    adapter = None if lora is None else parse_name(lora)
    if isinstance(adapter, Path) and out.exists() and any(map(out.samefile, adapter_files(adapter))):
        raise ArgumentError(f"{out} is the adapter being merged. Name another file.")
    layout = spec.family.gguf
    if spec.auxiliary(ClefHead):
        if layout.model_type != clef_files.GGUF.model_type:
            raise ArgumentError(f"GGUF has no form for a Clef model with experts. {model} still runs as it is.")
        layout = clef_files.GGUF
        spec = spec.without(MtpHead)  # that architecture has no place for one
    metadata, tensors = _metadata(spec, layout, quant), gguf_export.tensors(spec, layout)
    if not spec.checkpoint.generates:
        keys, layers = gguf_export.pipeline(spec, layout)
        metadata, tensors = metadata | keys, tensors + layers
    write_gguf(out, layout.architecture, metadata, tensors, on_progress)
