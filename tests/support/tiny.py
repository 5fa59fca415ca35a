"""Tiny random checkpoints, made by transformers."""

import json

import numpy as np
import torch
import transformers

from support.vocabularies import CHATML, SPECIAL, byte_level_json

VOCAB_SIZE = 416  # the tokenizers have fewer tokens: the rest is padding, as in real models
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128}
_GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
_MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.3,
}
_GRANITE_4 = {
    **_MULTIPLIERS,
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
    "mamba_n_heads": 8,
    "tie_word_embeddings": True,
}
_GRANITE_HYBRID = {
    **_GRANITE_4,
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "pad_token_id": None}
_SIX_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 64}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {"head_dim": 24, "sliding_window": 40, "pad_token_id": None}
_GEMMA_3 = {**_GEMMA, "num_hidden_layers": 3, "layer_types": [_SLIDING, _FULL, _SLIDING], "query_pre_attn_scalar": 24}
_GEMMA_4 = {**_GEMMA, "global_head_dim": 48, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
    "long_factor": [1.0, 1.5, 2.5, 4.0, 8.0, 16.0],
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_GPT_OSS = {
    "head_dim": 16,
    "sliding_window": 40,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "intermediate_size": 64,
}
# name: (model type, tokenizer style, settings)
VARIANTS = {
    "llama": ("llama", "smollm", {"tie_word_embeddings": True}),
    "llama3": ("llama", "llama3", {"rope_parameters": _LLAMA3_ROPE}),
    "llama-biased": (
        "llama",
        "smollm",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        },
    ),
    "llama-odd": ("llama", "smollm", {"hidden_size": 60, "intermediate_size": 75, "num_attention_heads": 6}),
    "mistral": ("mistral", "llama3", {"sliding_window": 150, "head_dim": 24}),
    "qwen2": ("qwen2", "qwen", {}),
    "qwen3": ("qwen3", "qwen", {"head_dim": 48, "tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        "qwen",
        {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True},
    ),
    "qwen3-yarn": ("qwen3", "qwen", {"head_dim": 32, "rope_parameters": _YARN}),
    "qwen3_5": ("qwen3_5_text", "qwen", {**_HYBRID, "tie_word_embeddings": True}),
    "qwen3_5-odd": (
        "qwen3_5_text",
        "qwen",
        {**_HYBRID, "linear_key_head_dim": 12, "linear_value_head_dim": 40, "linear_conv_kernel_dim": 2},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        "qwen",
        {
            **_HYBRID,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 128,
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        "llama3",
        {**_GROUPED_EXPERTS, "attention_bias": True, "use_qk_norm": True, "head_dim": 32},
    ),
    "glm4v_moe": (
        "glm4v_moe",
        "llama3",
        {
            **_GROUPED_EXPERTS,
            "head_dim": 32,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.5,
                "mrope_section": [2, 3, 3],
            },
        },
    ),
    "solar_open": ("solar_open", "qwen", {**_GROUPED_EXPERTS, "head_dim": 32, "rope_parameters": _YARN}),
    "deepseek_v3": (
        "deepseek_v3",
        "qwen",
        {
            **_GROUPED_EXPERTS,
            **_LATENT,
            "first_k_dense_replace": 1,
            "rope_parameters": {**_YARN, "mscale": 0.7, "mscale_all_dim": 0.7},
        },
    ),
    "deepseek_v3-odd": (
        "deepseek_v3",
        "qwen",
        {
            **_GROUPED_EXPERTS,
            **_LATENT,
            "first_k_dense_replace": 0,
            "q_lora_rank": None,
            "kv_lora_rank": 300,
            "rope_interleave": False,
            "attention_bias": True,
            "rope_parameters": _YARN,
        },
    ),
    "glm4_moe_lite": ("glm4_moe_lite", "llama3", {**_GROUPED_EXPERTS, **_LATENT, "v_head_dim": 48}),
    "youtu": ("youtu", "llama3", _LATENT),
    "granite": ("granite", "smollm", _MULTIPLIERS),
    "granite-4": ("granitemoehybrid", "llama3", {**_GRANITE_4, "position_embedding_type": "rope"}),
    "granite-4-nope": ("granitemoehybrid", "llama3", {**_GRANITE_4, "position_embedding_type": "nope"}),
    "granite-h": ("granitemoehybrid", "llama3", _GRANITE_HYBRID),
    "granite-h-moe": (
        "granitemoehybrid",
        "llama3",
        {
            **_GRANITE_HYBRID,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "intermediate_size": 32,
            "mamba_n_groups": 2,
        },
    ),
    "granite-h-odd": (
        "granitemoehybrid",
        "llama3",
        {
            **_GRANITE_HYBRID,
            "hidden_size": 56,
            "position_embedding_type": "rope",
            "mamba_expand": 3,
            "mamba_d_state": 21,
            "mamba_d_conv": 2,
            "mamba_conv_bias": False,
            "mamba_proj_bias": True,
        },
    ),
    "lfm2": ("lfm2", "llama3", {**_LFM2, "block_multiple_of": 32}),
    "lfm2-odd": ("lfm2", "llama3", {**_LFM2, "block_auto_adjust_ff_dim": False, "conv_bias": True, "conv_L_cache": 5}),
    "lfm2_moe": ("lfm2_moe", "llama3", {**_LFM2, **_SIX_EXPERTS, "num_dense_layers": 1}),
    "qwen3_next": (
        "qwen3_next",
        "qwen",
        {**_HYBRID, **_SIX_EXPERTS, "shared_expert_intermediate_size": 64, "rope_parameters": None},
    ),
    "smollm3": ("smollm3", "llama3", {"num_hidden_layers": 4, "pad_token_id": None}),
    "gemma3": ("gemma3_text", "llama3", _GEMMA_3),
    "gemma3-vision": (
        "gemma3",
        "llama3",
        {
            **_GEMMA_3,
            "num_hidden_layers": 6,
            "layer_types": [_SLIDING] * 5 + [_FULL],  # the only pattern that llama.cpp's converter knows
            "rope_parameters": {
                _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                _SLIDING: {"rope_type": "default", "rope_theta": 500.0},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        "llama3",
        {
            **_GEMMA_4,
            "num_hidden_layers": 6,
            "layer_types": [_SLIDING, _FULL] * 3,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCAB_SIZE,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        "llama3",
        {
            **_GEMMA_4,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "layer_types": [_SLIDING, _FULL],
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "gemma4-unified": ("gemma4_unified_text", "llama3", {**_GEMMA_4, "layer_types": [_SLIDING, _FULL]}),
    "phi4": (
        "phi3",
        "llama3",
        {"pad_token_id": None, "original_max_position_embeddings": 64, "rope_parameters": _LONG_ROPE},
    ),
    "phi3-odd": ("phi3", "llama3", {"pad_token_id": None, "sliding_window": 70}),
    "ministral3": (
        "ministral3",
        "llama3",
        {
            "head_dim": 24,
            "pad_token_id": None,
            "rope_parameters": {
                **_YARN,
                "factor": 32.0,
                "original_max_position_embeddings": 32,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.3,
            },
        },
    ),
    "mistral3": ("mistral3", "llama3", {"model_type": "mistral", "sliding_window": None}),
    "gpt_oss": ("gpt_oss", "llama3", {**_GPT_OSS, "rope_parameters": _YARN | {"truncate": True}}),
    "gpt_oss-odd": (
        "gpt_oss",
        "llama3",
        {
            **_GPT_OSS,
            "intermediate_size": 84,
            "layer_types": [_FULL, _SLIDING],
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        "llama3",
        {
            **_GROUPED_EXPERTS,
            **_LATENT,
            "num_hidden_layers": 3,
            "first_k_dense_replace": 1,
            "index_topk": 90,
            "index_n_heads": 32,
            "index_head_dim": 64,
            "index_topk_pattern": "FSF",
            "rms_norm_eps": 1e-6,  # in its two latent norms, transformers takes this whatever the config says
        },
    ),
    "longcat-odd": (
        "longcat_flash",
        "llama3",
        {
            **_LATENT,
            "num_hidden_layers": 4,
            "head_dim": 8,
            "n_routed_experts": 6,
            "zero_expert_num": 3,
            "moe_topk": 3,
            "expert_ffn_hidden_size": 32,
            "routed_scaling_factor": 2.0,
        },
    ),
    "qwen3_vl": ("qwen3_vl", "qwen", {"head_dim": 16, "rope_parameters": _MROPE}),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        "qwen",
        {**_SIX_EXPERTS, "moe_intermediate_size": 96, "head_dim": 16, "rope_parameters": _MROPE},
    ),
}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 28}
# The settings of their vision towers.
MULTIMODAL = dict.fromkeys(("qwen3_5_moe", "glm4v_moe", "qwen3_vl", "qwen3_vl_moe"), _VISION)
MULTIMODAL |= {"gemma3": _TOWER | {"patch_size": 1}, "mistral3": _TOWER}


def _model_class(config):
    multimodal = config.model_type in MULTIMODAL
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def make_checkpoint(folder, variant, *, seed=0, dtype=torch.float32, max_shard_size="1GB", **overrides):
    model_type, style, settings = VARIANTS[variant]
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    settings = json.loads(json.dumps(sizes | settings | overrides))
    if model_type in MULTIMODAL:
        settings = {"text_config": settings, "vision_config": dict(MULTIMODAL[model_type])}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = _model_class(config).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # Default norms and biases are ones and zeros, under which a mistake would not show.
        for name, weight in model.named_parameters():
            if "norm" in name or name.endswith((".router.scale", ".per_expert_scale")):
                weight.uniform_(0.4, 1.6, generator=generator)
                if model_type.startswith("gemma4") and ".q_norm." in name:
                    weight *= weight.shape[0] ** -0.5  # its scores have no other scale
                weight -= int(model_type.startswith(("qwen3_5", "qwen3_next", "gemma3")) and "linear_attn" not in name)
            elif name.endswith("gate_up_proj_bias"):
                weight.normal_(0, 4, generator=generator)  # so that some reach the clamp
            elif model_type == "gpt_oss" and name.endswith("down_proj"):
                weight.normal_(0, 0.02, generator=generator)
            elif name.endswith("A_log"):
                weight.uniform_(-4, 1, generator=generator)  # some heads remember for long
            else:
                weight.normal_(0, 1.5 * weight.shape[-1] ** -0.5, generator=generator)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                buffer.normal_(0, 0.2, generator=generator)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1, generator=generator)
    # Released Qwen3.5 checkpoints stack their experts, as transformers does in memory.
    stacked = model_type == "qwen3_5_moe"
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size, save_original_format=not stacked)
    edit_json(folder / "generation_config.json", do_sample=False)  # or some families follow their maker's advice
    (folder / "tokenizer.json").write_text(byte_level_json(style), encoding="utf-8")
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[2], "chat_template": CHATML}
    if style == "llama3":
        tokenizer_config |= {"bos_token": SPECIAL[3], "chat_template": "{{ bos_token }}" + CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def reference_model(source, dtype=torch.float32, **options):
    return _model_class(transformers.AutoConfig.from_pretrained(source)).from_pretrained(source, dtype=dtype, **options)


def reference_logits(source, ids, **options):
    with torch.no_grad():
        return reference_model(source, **options)(torch.tensor([ids]), use_cache=False).logits[0].float().numpy()


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 390, count).tolist()


def outcome(completion):
    """All that a caller can see, but the timings."""
    return completion.token_ids, completion.text, completion.finish_reason, completion.logprobs
