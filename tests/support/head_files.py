"""Writes draft heads as GGUF, under llama.cpp's names."""

import re

import gguf

_NAMES = {
    r"^model\.": "",
    r"^layers\.": "blk.",
    r"^norm\.": "output_norm.",
    r"^hidden_norm\.": "enc.output_norm.",
    r"^embed_tokens\.": "token_embd.",
    r"^lm_head\.": "output.",
    r"^(pre|post)_projection": r"nextn.\1_projection",
    r"^masked_embedding\.centroids": "masked_embd_centroids",
    r"^masked_embedding\.token_ordering": "masked_embd_ordering",
    r"^markov_head\.": "",
    r"^confidence_head\.proj": "conf_proj",
    r"^candidate_selector\.([a-z]+)_\w+(\.weight)?": r"selector_\1.weight",
    r"input_layernorm": "attn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk])_norm": r"attn_\1_norm",
    r"self_attn\.attention_sink_bias": "attn_sinks.weight",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"pre_feedforward_layernorm": "ffn_norm",
    r"post_feedforward_layernorm": "post_ffw_norm",
    r"layer_scalar": "layer_output_scale.weight",
    r"attention_conv\.": "attn_conv_",
    r"mlp_conv\.": "ffn_conv_",
    r"base_kernel": "base",
    r"kernel_projection": "proj",
}


def size_keys(config):
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
    }


def write_head(path, architecture, keys, tensors, tokenizer_from=None):
    """A key of None is left out."""
    writer = gguf.GGUFWriter(path, architecture)
    for name, field in gguf.GGUFReader(tokenizer_from).fields.items() if tokenizer_from else ():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key if key.startswith("tokenizer.") else f"{architecture}.{key}", value, kind)
    has_sandwiches = any("pre_feedforward" in name for name in tensors)
    names = _NAMES | {"post_attention_layernorm": "post_attention_norm" if has_sandwiches else "ffn_norm"}
    for name, tensor in tensors.items():
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
