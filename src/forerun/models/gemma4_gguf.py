"""Gemma 4 as GGUF describes it, where sizes differ from layer to layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.gguf_keys import GgufKeys
from forerun.models import gemma3, moe
from forerun.models.sliding import FULL, SLIDING

KV_HEADS, INNER = "attention.head_count_kv", "feed_forward_length"
WINDOWED_HEAD = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
_GLOBAL_HEAD = ("attention.value_length", "rope.dimension_count")


def _one_size(keys: GgufKeys, key: str, layers: Sequence[int]) -> Any:
    """What these layers have, of a key with a value for each layer or one for all."""
    given = keys.given.get(key)
    if not isinstance(given, list):
        return given
    if len(sizes := {given[index] for index in layers if index < len(given)}) > 1:
        raise keys.invalid(key, "the same in the layers of one kind", given)
    return next(iter(sizes), None)


def _read_gguf(keys: GgufKeys, config: dict[str, Any]) -> dict[str, Any]:
    found = gemma3.read_gguf(keys, config)
    if not (kinds := found.get("layer_types", [])[: config["num_hidden_layers"]]):
        raise keys.invalid(gemma3.PATTERN, "a list", keys.given.get(gemma3.PATTERN))
    sliding, full = ([i for i, each in enumerate(kinds) if each == kind] for kind in (SLIDING, FULL))
    head_dim = keys.whole(WINDOWED_HEAD[0], config.get("head_dim"))
    for names, size in ((WINDOWED_HEAD, head_dim), (_GLOBAL_HEAD, config.get("head_dim"))):
        for name in names:
            if (given := keys.take(name)) not in (None, size):
                raise keys.invalid(name, f"{size}, the size of a key", given)
    first_shared = len(kinds) - keys.whole("attention.shared_kv_layers", config.get("num_kv_shared_layers", 0))
    inner, later = (_one_size(keys, INNER, each) for each in (range(first_shared), range(first_shared, len(kinds))))
    own = {"head_dim": config.get("head_dim"), "num_key_value_heads": _one_size(keys, KV_HEADS, full)}
    keys.left = {key: value for key, value in keys.left.items() if key not in (KV_HEADS, INNER)}
    return found | {
        "head_dim": head_dim,
        "num_key_value_heads": _one_size(keys, KV_HEADS, sliding or full),
        "per_layer_config": dict.fromkeys(full, own),
        "intermediate_size": inner,
        "use_double_wide_mlp": later not in (None, inner),
        "enable_moe_block": bool(config.get("num_local_experts")),
    }


def fix_up(checkpoint: Checkpoint) -> Checkpoint:
    """GGUF says with its tensors that values come from the keys' projection."""
    if not checkpoint.gguf_metadata:  # an adapter's is empty, and its config may be a folder's
        return checkpoint
    first_global = min(checkpoint.config["per_layer_config"], default=0)
    has_values = f"model.layers.{first_global}.self_attn.v_proj.weight" in checkpoint.tensors
    return replace(checkpoint, config={"attention_k_eq_v": not has_values} | checkpoint.config)


def _from_ollama(metadata: dict[str, Any]) -> dict[str, Any]:
    """It calls the vocabulary SentencePiece's, and yet lists the merges."""
    if metadata.get("tokenizer.ggml.pre") == "gemma4" and "tokenizer.ggml.merges" in metadata:
        return metadata | {"tokenizer.ggml.model": "gemma4"}
    return metadata


GGUF = replace(
    gemma3.GGUF,
    architecture="gemma4",
    model_type="gemma4",
    keys={
        **gemma3.GGUF.keys,
        **moe.GGUF_KEYS,
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    },
    by_layer=(KV_HEADS, INNER),
    read=_read_gguf,
    tensor_names={
        **gemma3.GGUF.tensor_names,
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp.weight": "router.proj.weight",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # Ollama's name
        **{f"ffn_{role}_exps": f"experts.{role}_proj" for role in ("gate", "up", "down", "gate_up")},
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    },
    outer_names={
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    from_ollama=_from_ollama,
)
