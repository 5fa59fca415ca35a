"""Turns a Hugging Face or MLX folder into a Checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun.checkpoint import mtp
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.experts import unstack_experts, with_gates_apart, with_upright_stacks
from forerun.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_as_model, read_json
from forerun.checkpoint.fp8 import join_fp8_scales
from forerun.checkpoint.mlx import check_mlx_settings, join_mlx_scales
from forerun.checkpoint.mxfp4 import join_mxfp4_scales
from forerun.checkpoint.pipeline import Pipeline, folder_settings, pipeline_of_folder, take_dense
from forerun.checkpoint.rotation import MANIFEST_NAME, refuse_rotation, rotated_weights
from forerun.checkpoint.safetensors_file import head_file_name, read_safetensors, read_shards
from forerun.checkpoint.tensor import Tensor
from forerun.errors import ModelError

NOT_TEXT = re.compile(r"(model\.)?(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\.")
_RENAMES = [
    (re.compile(r"^(model\.language_model|language_model\.model)\."), "model."),
    (re.compile(r"^language_model\."), ""),
    (re.compile(r"^model\.mtp\."), "mtp."),
    (re.compile(r"\.switch_mlp\."), ".experts."),
    (re.compile(r"\.shared_expert\."), ".shared_experts."),
]
_DECLARED_HEAD = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


def our_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model nests the settings of its text tower."""
    if not isinstance(nested := config.get("text_config"), dict):
        return config
    outer = {key: config[key] for key in ("model_type", "tie_word_embeddings") if config.get(key) is not None}
    return config | {key: value for key, value in nested.items() if value is not None} | outer


def _quantization(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    settings = config.get("quantization") or config.get("quantization_config") or {}
    settings = settings if isinstance(settings, dict) else {"quant_method": settings}
    method = settings.get("quant_method")
    is_compressed_fp8 = (method, settings.get("format")) == ("compressed-tensors", "float-quantized")
    if method not in (None, "fp8", "mxfp4") and not is_compressed_fp8:
        raise ModelError(
            f"{source} has a quantization_config ({method!s:.60}), which Forerun cannot read. "
            "Use an FP8 or MLX version, a GGUF file, or the unquantised model with quant (--quant)."
        )
    # A head in a file of its own may name its modules without a prefix.
    bare = {"mtp." + key: value for key, value in settings.items()}
    return bare | {our_name(key): value for key, value in settings.items()}


def _in_our_layout(stored: Mapping[str, Tensor], config: Mapping[str, Any], source: str) -> dict[str, Tensor]:
    settings = _quantization(config, source)
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        if (ours := our_name(name)) in tensors:
            raise ModelError(f"{source} holds {ours} twice, once as {name}.")
        tensors[ours] = tensor.renamed(ours)
    tensors = join_mlx_scales(join_fp8_scales(tensors, settings), settings)
    tensors = with_gates_apart(join_mxfp4_scales(tensors))
    return unstack_experts(with_upright_stacks(tensors, config.get("hidden_size")))


def _in_head_layout(head: mtp.StoredHead, config: Mapping[str, Any], source: str) -> mtp.StoredHead:
    tensors = _in_our_layout(head.tensors, config, source)
    return replace(head, tensors=mtp.under_head_prefix(tensors, config.get("num_hidden_layers")))


def _prefixed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A head that is saved alone may have bare names."""
    return {"mtp." + name: tensor for name, tensor in tensors.items()} if mtp.EMBEDDING_NORM in tensors else tensors


def read_config(name: str, folder: Path) -> dict[str, Any]:
    """The text tower's settings. Refuses what they show of weights that cannot be read, with no need of those."""
    config = _text_config(read_json(folder / "config.json"))
    if (folder / MANIFEST_NAME).exists():
        raise rotated_weights(name, MANIFEST_NAME)
    refuse_rotation(config, name)
    quantization = _quantization(config, name)
    if "bits" in quantization and "quant_method" not in quantization:
        check_mlx_settings(quantization, name, "its weights")
    return config


def _pipeline(folder: Path, config: Mapping[str, Any], stored: dict[str, Tensor]) -> Pipeline | None:
    """Removes its layers from the tensors."""
    if scorer := take_dense(stored, "score"):
        return Pipeline(folder_settings(folder, config), scorer, ranks=True).with_settings(pooling="lasttoken")
    generates = "model.embed_tokens.weight" in stored
    try:
        pipeline = pipeline_of_folder(folder, config)
    except ModelError:
        if generates:
            return None
        raise
    return pipeline and replace(pipeline, generates=generates)


def open_folder(name: str, folder: Path, files: list[str]) -> Checkpoint:
    has_config = (folder / "config.json").exists()
    if (folder / ADAPTER_CONFIG).exists() and (not has_config or files == [ADAPTER_WEIGHTS]):
        raise adapter_as_model(name)
    config = read_config(name, folder)
    head_file = head_file_name(config, [path.name for path in folder.glob("*.safetensors")])
    in_shards = [file for file in files if file != head_file] or files
    stored = _prefixed(read_shards(folder, in_shards)) if files or has_config else {}
    if (
        head_file
        and head_file not in in_shards
        and (folder / head_file).exists()
        and not any("mtp." in key for key in stored)
    ):
        stored |= _prefixed(read_safetensors(folder / head_file))
    stored = {key: tensor for key, tensor in stored.items() if not NOT_TEXT.match(key)}
    pipeline = _pipeline(folder, config, stored)
    if pipeline and "embed_tokens.weight" in stored:  # a decoder that was saved without its head
        stored = {f"model.{key}": tensor for key, tensor in stored.items()}
    if pipeline and not pipeline.generates:
        config["tie_word_embeddings"] = True

    config["num_hidden_layers"] = layers = mtp.backbone_layers(stored, config.get("num_hidden_layers"))
    backbone, head = mtp.separate_head(stored, layers, any(config.get(key) for key in _DECLARED_HEAD))
    if head_file and not head.tensors and not (folder / head_file).exists():
        head = mtp.unusable_head(f"{folder / head_file}, which its config names as mtp_file, is missing")
    if not has_config and (backbone or not head.tensors):
        raise ModelError(f"{folder} has no config.json and no GGUF file. Give the whole model folder.")
    tensors = _in_our_layout(backbone, config, name)
    try:
        head = _in_head_layout(head, config, name) if head.tensors else head
    except ModelError as error:
        head = mtp.unusable_head(str(error))
    generation = read_json(folder / "generation_config.json")
    return Checkpoint(
        name, folder, config, generation, tensors, head, stored_names=frozenset(stored), pipeline=pipeline
    )
