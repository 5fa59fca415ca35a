"""Opens a model by path or hub name. GGUF and Hugging Face folders end in one form."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.checkpoint import gguf_names
from forerun.checkpoint.experts import unstack_experts
from forerun.checkpoint.files import GGUF_MAGIC, foreign_file, open_binary, read_json
from forerun.checkpoint.gguf_file import read_gguf
from forerun.checkpoint.hub import fetch_model, gguf_models
from forerun.checkpoint.safetensors_file import files_of_model, read_safetensors, read_shards, shard_names
from forerun.checkpoint.tensor import Tensor
from forerun.errors import ArgumentError, ModelError

_HUB_NAME = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?/?")


@dataclass(frozen=True)
class Checkpoint:
    """Only headers have been read. Names are Hugging Face's throughout."""

    name: str  # as the user gave it
    path: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tensors: dict[str, Tensor]
    gguf_metadata: dict[str, Any] | None = None


def parse_name(model: object) -> Path | tuple[str, str | None]:
    """An existing path, or a hub repository and its tag. Downloads nothing."""
    if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
        raise ArgumentError(f"The model must be a path or a hub name, not {model!r:.80}.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown user)
    try:
        if path.exists():
            return path
    except OSError as error:
        raise ModelError(f"Cannot read {name:.200}: {error.strerror}.") from None
    match = _HUB_NAME.fullmatch(name)
    if match and not match[1].endswith((".gguf", ".safetensors")):
        return match[1], match[2]
    raise ModelError(
        f"{name} does not exist. Give a GGUF file, a model folder, or a hub name such as org/repo or org/repo:Q4_K_M."
    )


def _open_gguf(name: str, path: Path) -> Checkpoint:
    metadata, stored = read_gguf(path)
    config = gguf_names.config_from_metadata(metadata, str(path))
    tensors = {}
    for tensor in stored.values():
        ours = gguf_names.from_gguf_name(metadata["general.architecture"], tensor.name)
        adjacent = gguf_names.has_adjacent_rope(config["model_type"], ours)
        tensors[ours] = replace(tensor, name=ours, adjacent_rope_head=config.get("head_dim", 0) if adjacent else 0)
    # GGUF says these with its tensors.
    if embedding := tensors.get("model.embed_tokens.weight"):
        config["vocab_size"] = embedding.shape[0]
    config["tie_word_embeddings"] = "lm_head.weight" not in tensors
    config["attention_bias"] = "model.layers.0.self_attn.q_proj.bias" in tensors
    config["use_qk_norm"] = "model.layers.0.self_attn.q_norm.weight" in tensors
    config["mlp_bias"] = "model.layers.0.mlp.up_proj.bias" in tensors
    generation = {ours: metadata[key] for key, ours in gguf_names.SAMPLING.items() if key in metadata}
    return Checkpoint(name, path, config, generation, unstack_experts(tensors), metadata)


def _open_folder(name: str, folder: Path, files: list[str]) -> Checkpoint:
    if not (folder / "config.json").exists():
        raise ModelError(f"{folder} has no config.json and no GGUF file. Give the whole model folder.")
    config = read_json(folder / "config.json")
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = quantization.get("quant_method", "MLX") if isinstance(quantization, dict) else quantization
        raise ModelError(
            f"{name} has a quantization_config ({method}), which Forerun cannot read. "
            "Use the unquantised model with quant (--quant), or a GGUF file of it."
        )
    tensors = unstack_experts(read_shards(folder, files))
    return Checkpoint(name, folder, config, read_json(folder / "generation_config.json"), tensors)


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    found, name = parse_name(model), str(model)
    path = found if isinstance(found, Path) else fetch_model(*found)
    if path.is_dir():
        shards, models = shard_names(path), gguf_models([file.name for file in path.glob("*.gguf")])
        if len(models) > 1 and not shards:
            raise ModelError(f"{name} holds several models. Name one of them: {', '.join(sorted(models))}.")
        if models and not shards:
            return _open_gguf(name, path / models[0])
        return _open_folder(name, path, shards)
    if path.suffix == ".safetensors":
        read_safetensors(path)  # a fault in the file that was named comes first
        return _open_folder(name, path.parent, files_of_model(path))
    with open_binary(path) as file:
        if file.read(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise foreign_file(path, "a GGUF or safetensors file")
    return _open_gguf(name, path)
