"""GGUF's names for tensors and settings, and ours, which are Hugging Face's."""

import re
from typing import Any

from forerun.errors import ModelError

ROPE_FACTORS = "rope_freqs.weight"  # divides the frequencies; Hugging Face folders compute it instead

_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
# Keys under the architecture's prefix.
SETTINGS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
HEAD_DIM_ECHOES = ("attention.value_length", "rope.dimension_count")
# Converters write these, and they change nothing in our families.
_REMARKS = (
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "use_parallel_residual",
)
SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}


def _translate(name: str, modules: dict[str, str], layer_modules: dict[str, str], old: str, new: str) -> str:
    module, _, kind = name.rpartition(".")
    if (match := re.fullmatch(rf"{re.escape(old)}\.(\d+)\.(.+)", module)) and match[2] in layer_modules:
        return f"{new}.{match[1]}.{layer_modules[match[2]]}.{kind}"
    return f"{modules[module]}.{kind}" if module in modules else name


def from_gguf_name(name: str) -> str:
    """An unknown name is kept as it is."""
    return _translate(name, _MODULES, _LAYER_MODULES, "blk", "model.layers")


def to_gguf_name(name: str) -> str:
    modules, layer_modules = ({ours: theirs for theirs, ours in t.items()} for t in (_MODULES, _LAYER_MODULES))
    return _translate(name, modules, layer_modules, "model.layers", "blk")


def has_adjacent_rope(architecture: str, name: str) -> bool:
    return architecture == "llama" and (".q_proj." in name or ".k_proj." in name)


def config_from_metadata(metadata: dict[str, Any], source: str) -> dict[str, Any]:
    """Settings that we cannot express are listed under "unsupported_gguf_keys"."""
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise ModelError(f"{source} names no general.architecture, so it is not a model.")
    prefix = architecture + "."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    scalars = {key: keys.pop(key) for key in list(keys) if isinstance(keys[key], int | float | str)}

    config = {"model_type": architecture} | {SETTINGS[key]: scalars.pop(key) for key in SETTINGS if key in scalars}
    width, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads > 0:
        config.setdefault("head_dim", width // heads)
    factor = scalars.pop("rope.scaling.factor", None) or scalars.pop("rope.scale_linear", None)
    if (scaling := scalars.pop("rope.scaling.type", "linear" if factor else "none")) != "none":
        config["rope_scaling"] = {"rope_type": scaling, "factor": factor or 1.0}

    for remark in _REMARKS:
        scalars.pop(remark, None)
    neutral: dict[str, object] = {"attention.causal": True, "rope.scaling.attn_factor": 1}
    neutral |= dict.fromkeys(HEAD_DIM_ECHOES, config.get("head_dim", 0))
    config["unsupported_gguf_keys"] = [
        *(f"{prefix}{key} = {value}" for key, value in scalars.items() if value != neutral.get(key, 0)),
        *(f"{prefix}{key} as a list" for key in keys),
    ]
    return config
