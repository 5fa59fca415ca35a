"""Turns a GGUF file into a Checkpoint."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from forerun.checkpoint import gguf_names, mtp
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.experts import unstack_experts
from forerun.checkpoint.files import adapter_as_model
from forerun.checkpoint.gguf_file import read_gguf
from forerun.checkpoint.gguf_layout import Config, GgufLayout
from forerun.checkpoint.gguf_settings import OTHER_SAMPLING, SAMPLING, config_from_metadata
from forerun.checkpoint.pipeline import GGUF_KEYS, pipeline_of_gguf
from forerun.checkpoint.rotation import refuse_rotation
from forerun.checkpoint.tensor import Tensor
from forerun.errors import ModelError

# The vision and audio towers, which some converters keep in the file.
_NOT_TEXT = ("v.", "a.", "mm.", "model.vision_tower.")
_MOST_DIVISOR_BYTES = 1 << 16  # far more than any head has pairs
# Matrices that may be stored as vectors: llama-quantize drops outer axes of one.
_ONE_ROW = (".ffn_gate_inp_shexp.weight", "decision.scorer_out.weight", "conf_proj.weight", "token_types.weight")


def _qkv_parts(rows: int, config: Config) -> dict[str, int]:
    heads, head_dim = config.get("num_key_value_heads", config.get("num_attention_heads")), config.get("head_dim")
    kv_rows = heads * head_dim if type(heads) is int and type(head_dim) is int else 0
    return {"attn_q": rows - 2 * kv_rows, "attn_k": kv_rows, "attn_v": kv_rows}


def _unfused(stored: Mapping[str, Tensor], layout: GgufLayout, config: Config) -> Iterator[Tensor]:
    """A tensor that does not fit the config is left whole, for the model to refuse."""
    for name, tensor in stored.items():
        match = re.fullmatch(r"(blk\.\d+)\.(\w+)\.(\w+)", name)
        block, module, kind = match.groups() if match else ("", "", "")
        is_qkv = module == "attn_qkv" and f"{block}.ssm_a" not in stored  # recurrent layers use the name too
        parts = _qkv_parts(tensor.shape[0], config) if is_qkv else layout.fused_parts(module, tensor.shape[0], config)
        if parts and min(parts.values()) > 0:
            start = 0
            for part, rows in parts.items():
                yield tensor.rows(start, rows).renamed(f"{block}.{part}.{kind}")
                start += rows
        elif name.endswith(_ONE_ROW) and len(tensor.shape) == 1:
            yield tensor.reshaped(1, *tensor.shape)
        elif not name.startswith(_NOT_TEXT):
            yield tensor


def in_our_layout(stored: Mapping[str, Tensor], layout: GgufLayout, config: Config) -> dict[str, Tensor]:
    tensors = {}
    for tensor in _unfused(stored, layout, config):
        ours = tensor.renamed(gguf_names.from_gguf_name(layout, tensor.name))
        tensors[ours.name] = gguf_names.swap_rope_layout(ours, layout, config.get("head_dim"), to_halves=True)
    return tensors


def _head(head: mtp.StoredHead, backbone: Mapping[str, Tensor], layers: object) -> mtp.StoredHead:
    if not head.tensors:
        return head
    tensors = mtp.under_head_prefix(head.tensors, layers)
    if head.finding.endswith("mtp."):
        return replace(head, tensors=tensors)
    # A block may leave its own parts to the first, and the first its output norm to the backbone.
    first = {part: tensors.get(f"{mtp.HEAD}0.{part}") for part in mtp.SHARED_PARTS.values()}
    first["shared_head.norm.weight"] = first["shared_head.norm.weight"] or backbone.get("model.norm.weight")
    for index in range(mtp.head_layers(tensors)):
        for part, tensor in first.items():
            if tensor and (name := f"{mtp.HEAD}{index}.{part}") not in tensors:
                tensors[name] = tensor.renamed(name)
    return replace(head, finding=f"blk.{layers}.", tensors=tensors)


def _generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    names = SAMPLING | OTHER_SAMPLING | {"tokenizer.ggml.suppress_tokens": "suppress_tokens"}
    found = {ours: metadata[key] for key, ours in names.items() if key in metadata}
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in found.items()}


def _under_own_architecture(
    metadata: dict[str, Any], stored: Mapping[str, Tensor], layouts: Mapping[str, GgufLayout]
) -> dict[str, Any]:
    for layout in layouts.values():
        alias, module = layout.ollama_alias or ("", "")
        if alias and alias == metadata["general.architecture"] and any(f".{module}." in name for name in stored):
            moved = {re.sub(rf"^{alias}\.", f"{layout.architecture}.", key): value for key, value in metadata.items()}
            return moved | {"general.architecture": layout.architecture}
    return metadata


def open_gguf(name: str, path: Path, layouts: Mapping[str, GgufLayout]) -> Checkpoint:
    metadata, stored = read_gguf(path)
    if not isinstance(metadata.get("general.architecture"), str):
        raise ModelError(f"{path} names no general.architecture, so it is not a model.")
    if metadata.get("general.type") == "adapter":
        raise adapter_as_model(path)
    refuse_rotation(metadata, str(path))
    metadata = _under_own_architecture(metadata, stored, layouts)
    architecture = metadata["general.architecture"]
    if layout := layouts.get(architecture):
        metadata = layout.from_ollama(metadata)
        pipeline = pipeline_of_gguf(metadata, stored, path)
        of_pipeline = {f"{architecture}.{key}" for key in GGUF_KEYS}
        settings = {key: value for key, value in metadata.items() if key not in of_pipeline}
        config = config_from_metadata(settings, layout, str(path), stored)
    else:  # for the model to refuse by name
        layout = GgufLayout(architecture, architecture)
        config = {"model_type": architecture}
        pipeline = None
    tensors = in_our_layout(stored, layout, config)
    # GGUF says these with its tensors.
    if embedding := tensors.get("model.embed_tokens.weight"):
        config["vocab_size"] = embedding.shape[0]
    config["tie_word_embeddings"] = "lm_head.weight" not in tensors
    config["attention_bias"] = any(re.search(r"\.(q_proj|kv_a_proj_with_mqa)\.bias$", key) for key in tensors)
    config["use_qk_norm"] = "model.layers.0.self_attn.q_norm.weight" in tensors
    config["mlp_bias"] = "model.layers.0.mlp.up_proj.bias" in tensors
    experts = (tensor for key, tensor in stored.items() if key.endswith(".ffn_down_exps.weight"))
    if stacked := next(experts, None):
        config.setdefault("moe_intermediate_size", stacked.shape[-1])  # Ollama leaves it out
    for table, setting in gguf_names.ROPE_TABLES.items():
        if divisors := tensors.pop(table, None):
            config[setting] = divisors.floats().tolist() if divisors.nbytes <= _MOST_DIVISOR_BYTES else []

    layers = config.get("num_hidden_layers")
    backbone, head = mtp.separate_head(unstack_experts(tensors), layers, bool(config.get("num_nextn_predict_layers")))
    generation = _generation_config(metadata)
    head = _head(head, backbone, layers)
    return Checkpoint(name, path, config, generation, backbone, head, metadata, pipeline=pipeline)
