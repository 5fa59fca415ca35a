"""Block heads as GGUF and their makers' folders have them, brought to one set of names."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.gguf_keys import GgufKeys
from forerun.checkpoint.gguf_layout import Config, GgufLayout
from forerun.checkpoint.tensor import Tensor
from forerun.errors import ModelError
from forerun.models.dflash import MARKOV, SELECTOR
from forerun.models.head_vocabulary import pop_target_ids
from forerun.models.sliding import FULL, SLIDING

_SAME_KEYS = (
    "block_size",
    "conv_kernel_size",
    "conv_group_size",
    "selector_rank",
    "selector_top_k",
    "sample_from_anchor",
    "has_confidence_head",
    "final_logit_softcapping",
)
_RENAMES = {
    r"^model\.": "",
    r"^encoder\.fc\.": "fc.",
    r"^encoder\.output_norm_enc\.": "hidden_norm.",
    r"^confidence_proj\.": "confidence_head.proj.",
    r"^(layers|norm|embed_tokens)\.": r"model.\1.",
    r"\.self_attn\.\w*sink\w*(\.weight)?$": ".self_attn.sinks",
    r"_codebook$": "_codebook.weight",
}
_GEMMA_NORMS = {
    "post_attention_layernorm": "attention_out_norm",
    "pre_feedforward_layernorm": "post_attention_layernorm",
}
_ROTATED = re.compile(r"\.self_attn\.[qk]_(proj|norm)\.weight$")


def _read_gguf(keys: GgufKeys, config: Config) -> Config:
    pattern = keys.left.pop("attention.sliding_window_pattern", None)
    found = {"target_layers": keys.left.pop("target_layers", None)}
    if config.get("sliding_window") and isinstance(pattern, list):
        found["layer_types"] = [SLIDING if flag else FULL for flag in pattern]
    return found


GGUF = GgufLayout(
    "dflash",
    "dflash",
    keys={
        **{key: key for key in _SAME_KEYS},
        "attention.causal": "is_causal",
        "attention.scale": "attention_scale",
        "attention.sliding_window": "sliding_window",
        "attention.value_scale": "attention_value_scale",
        "embedding_scale": "input_embedding_scale",
        "hidden_activation": "hidden_act",
        "logit_scale": "output_multiplier",
    },
    read=_read_gguf,
    tensor_names={
        "attn_sinks.weight": "self_attn.sinks",
        "post_attention_norm": "attention_out_norm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "layer_output_scale.weight": "layer_scalar",
        "attn_conv_base": "attention_conv.base_kernel",
        "attn_conv_proj": "attention_conv.kernel_projection",
        "ffn_conv_base": "mlp_conv.base_kernel",
        "ffn_conv_proj": "mlp_conv.kernel_projection",
    },
    outer_names={
        "enc.output_norm": "hidden_norm",
        "markov_w1": "markov_head.markov_w1",
        "markov_w2": "markov_head.markov_w2",
        "conf_proj": "confidence_head.proj",
        "selector_predecessor": "candidate_selector.predecessor_codebook",
        "selector_successor": "candidate_selector.successor_codebook",
        "selector_hidden": "candidate_selector.hidden_projection",
    },
)


def _our_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def block_type(checkpoint: Checkpoint) -> str | None:
    """The spec_type of a block head. Their configs name several architectures, a plain Qwen3 among them."""
    names = {_our_name(name) for name in checkpoint.tensors if "layers." not in name}
    if "hidden_norm.weight" not in names:
        return None
    return "draft-dspark" if MARKOV in names else "draft-dflash2" if SELECTOR in names else "draft-dflash"


def _folder_settings(given: Config) -> Config:
    config = dict(given)
    for key in ("transformer_layer_config", "dflash_config"):
        config |= nested if isinstance(nested := given.get(key), dict) else {}
    outputs = config.get("target_layer_ids")
    inputs = [tap + 1 if type(tap) is int else tap for tap in outputs] if isinstance(outputs, list) else None
    config["target_layers"] = inputs or config.get("aux_hidden_state_layer_ids")
    is_speculators = "transformer_layer_config" in given or "aux_hidden_state_layer_ids" in given
    config.setdefault("sample_from_anchor", not is_speculators)
    if config.get("is_causal") is None:
        config["is_causal"] = config.get("causal")
    config["sliding_window"] = config.get("swa_window_size") or config.get("sliding_window")
    if config.get("use_swa") and type(layers := config.get("num_hidden_layers")) is int:
        config["layer_types"] = [SLIDING] * min(layers, 1024)
    elif config.get("use_sliding_window") is False:
        config["layer_types"] = None
    return config | {"use_sliding_window": None}


def _from_gemma(checkpoint: Checkpoint) -> Checkpoint:
    """Its layers are Gemma 4's global ones."""
    config = checkpoint.config
    own: dict[str, Any] = {
        "head_dim": config.get("global_head_dim"),
        "num_key_value_heads": config.get("num_global_key_value_heads"),
        "attention_scale": 1,
        "hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh"),
        "rope_parameters": config.get("rope_parameters")
        or {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        **dict.fromkeys(("hidden_activation", "num_experts", "use_bidirectional_attention")),
    }
    return replace(checkpoint.renamed(_GEMMA_NORMS), config=config | own)


def _in_halves(tensor: Tensor, head_dim: object) -> Tensor:
    """From rotated pairs that are side by side."""
    if not _ROTATED.search(tensor.name) or type(head_dim) is not int or head_dim < 2:
        return tensor
    if head_dim % 2 or tensor.shape[0] % head_dim:
        return tensor  # for the head to refuse
    return tensor.reordered(np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())


def read_block_head(checkpoint: Checkpoint) -> tuple[Checkpoint, NDArray[np.int64] | None]:
    """The head, and the target's id for each token of its vocabulary if it has one of its own."""
    tensors = {_our_name(name): tensor.renamed(_our_name(name)) for name, tensor in checkpoint.tensors.items()}
    target_ids = pop_target_ids(tensors, checkpoint)
    if checkpoint.gguf_metadata is not None:
        mask = {"mask_token_id": checkpoint.gguf_metadata.get("tokenizer.ggml.mask_token_id")}
        return replace(checkpoint, config=checkpoint.config | mask, tensors=tensors), target_ids
    if (checkpoint.path / "mask_embedding.pt").exists():
        raise ModelError("it keeps its mask in mask_embedding.pt, which Forerun does not read. Use its GGUF file.")
    config = _folder_settings(checkpoint.config)
    if config.get("rope_is_neox_style") is False:
        tensors = {name: _in_halves(tensor, config.get("head_dim")) for name, tensor in tensors.items()}
    if config.get("has_embed_tokens") is False:
        tensors.pop("model.embed_tokens.weight", None)
    if "model.layers.0.pre_feedforward_layernorm.weight" in tensors:
        return _from_gemma(replace(checkpoint, config=config, tensors=tensors)), target_ids
    if MARKOV in tensors and target_ids is None:
        tensors.pop("lm_head.weight", None)  # a copy of the target's
    return replace(checkpoint, config=config, tensors=tensors), target_ids
