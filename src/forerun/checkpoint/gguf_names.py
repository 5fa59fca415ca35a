"""GGUF's names for tensors and settings, and ours, which are Hugging Face's."""

import functools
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
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{role}_exps": f"mlp.experts.{role}_proj" for role in ("gate", "up", "down", "gate_up")},
    **{f"ffn_{role}_shexp": f"mlp.shared_experts.{role}_proj" for role in ("gate", "up", "down")},
}
_LAYER_TENSORS = {
    f"{theirs}.{kind}": f"{ours}.{kind}" for theirs, ours in _LAYER_MODULES.items() for kind in ("weight", "bias")
} | {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
_TENSORS = {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in _MODULES.items()}
# Where they differ from ours.
ARCHITECTURES = {"qwen3_moe": "qwen3moe", "glm4_moe": "glm4moe"}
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
_EXPERT_SIZES = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
EXPERT_SETTINGS = {
    "qwen3moe": _EXPERT_SIZES,
    "glm4moe": {
        **_EXPERT_SIZES,
        "expert_shared_count": "n_shared_experts",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_weights_scale": "routed_scaling_factor",
        "expert_weights_norm": "norm_topk_prob",
        "leading_dense_block_count": "first_k_dense_replace",
    },
}
SIGMOID_GATING = 2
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


@functools.cache
def _layer_tensors(architecture: str) -> dict[str, str]:
    if architecture != "glm4moe":
        return _LAYER_TENSORS
    return {theirs.replace("ffn_norm", "post_attention_norm"): ours for theirs, ours in _LAYER_TENSORS.items()}


def from_gguf_name(architecture: str, name: str) -> str:
    """An unknown name is kept as it is, under our prefix for its layer."""
    if match := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
        return f"model.layers.{match[1]}.{_layer_tensors(architecture).get(match[2], match[2])}"
    return _TENSORS.get(name, name)


def to_gguf_name(architecture: str, name: str) -> str:
    def theirs(table: dict[str, str], ours: str) -> str:
        return next((key for key, value in table.items() if value == ours), ours)

    if match := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name):
        return f"blk.{match[1]}.{theirs(_layer_tensors(architecture), match[2])}"
    return theirs(_TENSORS, name)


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

    known = SETTINGS | EXPERT_SETTINGS.get(architecture, {})
    config: dict[str, Any] = {known[key]: scalars.pop(key) for key in known if key in scalars}
    config["model_type"] = next(
        (ours for ours, theirs in ARCHITECTURES.items() if theirs == architecture), architecture
    )
    config["norm_topk_prob"] = config.get("norm_topk_prob", architecture == "qwen3moe")
    # The count of blocks includes those of a draft head.
    blocks, head_blocks = config.get("num_hidden_layers"), scalars.pop("nextn_predict_layers", 0)
    if isinstance(blocks, int) and isinstance(head_blocks, int):
        config |= {"num_hidden_layers": blocks - head_blocks, "num_nextn_predict_layers": head_blocks}
    width, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads > 0:
        config.setdefault("head_dim", width // heads)
    head_dim = config.get("head_dim")
    if isinstance(head_dim, int) and head_dim and isinstance(scalars.get("rope.dimension_count", 0), int):
        config["partial_rotary_factor"] = scalars.pop("rope.dimension_count", head_dim) / head_dim
    factor = scalars.pop("rope.scaling.factor", None) or scalars.pop("rope.scale_linear", None)
    if (scaling := scalars.pop("rope.scaling.type", "linear" if factor else "none")) != "none":
        config["rope_scaling"] = {"rope_type": scaling, "factor": factor or 1.0}

    for remark in _REMARKS:
        scalars.pop(remark, None)
    neutral: dict[str, object] = {"attention.causal": True, "rope.scaling.attn_factor": 1}
    neutral["attention.value_length"] = head_dim
    if architecture == "glm4moe":
        neutral["expert_gating_func"] = SIGMOID_GATING
    config["unsupported_gguf_keys"] = [
        *(f"{prefix}{key} = {value}" for key, value in scalars.items() if value != neutral.get(key, 0)),
        *(f"{prefix}{key} as a list" for key in keys),
    ]
    return config
