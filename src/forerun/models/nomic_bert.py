"""Nomic Embed (arXiv:2402.01613): BERT with rotary positions and a gated MLP, and without biases."""

from dataclasses import replace
from typing import Any

from forerun.backends.graph import Rows
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.tensor import Tensor
from forerun.models import bert, encoder
from forerun.models.encoder import Attention, Encoder, EncoderConfig, LayerNorm
from forerun.models.family import Family
from forerun.models.layers import Mlp
from forerun.models.rope import Rope
from forerun.models.settings import Settings
from forerun.models.weights import Weights

# The first releases have GPT-2's names for their settings.
_FIRST_NAMES = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
_NEUTRAL = {
    "activation_function": "swiglu",
    "causal": False,
    "prenorm": False,
    "parallel_block": False,
    "use_rms_norm": False,
    "moe_every_n_layers": 0,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
}


class Config(EncoderConfig):
    learns_positions = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.with_defaults(**{ours: settings.get(own) for ours, own in _FIRST_NAMES.items()}))
        for key, neutral in _NEUTRAL.items():
            settings.refuse_unless(key, neutral)
        self.max_position_embeddings = min(self.max_position_embeddings, settings.size("max_trained_positions", 2048))

    def parse_rope(self, settings: Settings) -> Rope:
        settings.refuse_unless("rope_type", "default", "dynamic")  # that scales only beyond the trained length
        return Rope.plain(settings.with_defaults(rope_theta=1000), self.head_dim)

    def gguf_settings(self, head_layers: int) -> dict[str, Any]:
        return super().gguf_settings(head_layers) | {"rope.freq_base": self.rope.theta}


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        self.self_attn = Attention(config, weights.under("self_attn"), config.rope, bias=False)
        self.post_attention_layernorm = LayerNorm(config, weights.under("post_attention_layernorm"))
        self.mlp = Mlp(config, weights.under("mlp"))
        self.post_mlp_layernorm = LayerNorm(config, weights.under("post_mlp_layernorm"))

    def __call__(self, x: Rows) -> Rows:
        x = self.post_attention_layernorm(x + self.self_attn(x))
        return self.post_mlp_layernorm(x + self.mlp(x))


_USUAL_NAMES = {
    "emb_ln.": "embeddings.LayerNorm.",
    **encoder.EMBEDDING_NAMES,
    "encoder.layers.": "layers.",
    "layers.": "model.layers.",
    ".attn.out_proj.": ".self_attn.o_proj.",
    ".attn.Wqkv.": ".self_attn.qkv_proj.",
    ".fc11.": ".up_proj.",
    ".fc12.": ".gate_proj.",
    ".fc2.": ".down_proj.",
    ".norm1.": ".post_attention_layernorm.",
    ".norm2.": ".post_mlp_layernorm.",
}


def _with_qkv_apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    apart = {name: tensor for name, tensor in tensors.items() if ".qkv_proj." not in name}
    for name in tensors.keys() - apart.keys():
        rows = tensors[name].shape[0] // 3
        for index, role in enumerate("qkv"):
            part = tensors[name].rows(index * rows, rows).renamed(name.replace("qkv_proj", f"{role}_proj"))
            apart[part.name] = part
    return apart


def _fix_up(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.gguf_metadata is None:
        checkpoint = checkpoint.renamed(_USUAL_NAMES).with_tensors(_with_qkv_apart)
    return encoder.with_default_pipeline(checkpoint)


_GGUF = replace(bert.GGUF, architecture="nomic-bert", model_type="nomic_bert")
FAMILIES = [Family("nomic_bert", Config, Layer, _GGUF, decoder=Encoder, fix_up=_fix_up)]
