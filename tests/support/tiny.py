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
    "qwen2": ("qwen2", "qwen", {}),
    "qwen3": ("qwen3", "qwen", {"head_dim": 48, "tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        "qwen",
        {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True},
    ),
    "glm4_moe": (
        "glm4_moe",
        "llama3",
        {
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "n_shared_experts": 2,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 2.5,
            "attention_bias": True,
            "use_qk_norm": True,
            "head_dim": 32,
        },
    ),
}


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
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(sizes | settings | overrides)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # Default norms and biases are ones and zeros, under which a mistake would not show.
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.4, 1.6, generator=generator)
            else:
                weight.normal_(0, 1.5 * weight.shape[-1] ** -0.5, generator=generator)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.2, generator=generator)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    (folder / "tokenizer.json").write_text(byte_level_json(style), encoding="utf-8")
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[2], "chat_template": CHATML}
    if style == "llama3":
        tokenizer_config |= {"bos_token": SPECIAL[3], "chat_template": "{{ bos_token }}" + CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def reference_model(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def reference_logits(source, ids):
    with torch.no_grad():
        return reference_model(source)(torch.tensor([ids])).logits[0].numpy()


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 390, count).tolist()


def outcome(completion):
    """All that a caller can see, but the timings."""
    return completion.token_ids, completion.text, completion.finish_reason, completion.logprobs
