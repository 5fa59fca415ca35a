"""A tiny EAGLE-3 head in each of its three layouts, and its arithmetic in plain PyTorch."""

import json
from dataclasses import dataclass

import gguf
import torch
from safetensors.torch import save_file
from torch.nn import functional

from support.tiny import VOCAB_SIZE, reference_model

LAYOUTS = ("safeailab", "speculators", "gguf")
HEADS, KV_HEADS, HEAD_DIM, INNER, THETA = 4, 2, 16, 96, 5000.0
_GGUF_NAMES = {
    "layer.input_layernorm": "blk.0.attn_norm",
    "layer.hidden_norm": "blk.0.attn_norm_2",
    "layer.post_attention_layernorm": "blk.0.ffn_norm",
    "layer.self_attn.o_proj": "blk.0.attn_output",
    **{f"layer.self_attn.{part}_proj": f"blk.0.attn_{part}" for part in "qkv"},
    **{f"layer.mlp.{part}_proj": f"blk.0.ffn_{part}" for part in ("gate", "up", "down")},
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens": "token_embd",
    "input_norm": "enc.output_norm",
}


@dataclass
class Head:
    taps: tuple = (1, 0, 2)
    width: int = 64
    vocabulary: tuple | None = tuple(range(0, VOCAB_SIZE, 2))  # None for the target's
    options: tuple = ()

    def __post_init__(self):
        d, generator = self.width, torch.Generator().manual_seed(7)
        self.target_ids = torch.tensor(self.vocabulary or range(VOCAB_SIZE))
        shapes = {
            "fc": (d, 192),
            "layer.self_attn.q_proj": (HEADS * HEAD_DIM, 2 * d),
            "layer.self_attn.k_proj": (KV_HEADS * HEAD_DIM, 2 * d),
            "layer.self_attn.v_proj": (KV_HEADS * HEAD_DIM, 2 * d),
            "layer.self_attn.o_proj": (d, HEADS * HEAD_DIM),
            "layer.mlp.gate_proj": (INNER, d),
            "layer.mlp.up_proj": (INNER, d),
            "layer.mlp.down_proj": (d, INNER),
        }
        shapes |= {"lm_head": (len(self.target_ids), d)} if self.vocabulary else {}
        shapes |= {"embed_tokens": (VOCAB_SIZE, d)} if d != 64 else {}
        norms = dict.fromkeys(
            ["layer.input_layernorm", "layer.hidden_norm", "layer.post_attention_layernorm", "norm"], d
        )
        norms |= {"input_norm": 192} if "norm_before_fc" in self.options else {}
        norms |= {f"fc_norm.{i}": 64 for i in range(3) if "fc_norm" in self.options}
        self.weights = {
            name: torch.randn(shape, generator=generator) * shape[1] ** -0.5 for name, shape in shapes.items()
        }
        self.weights |= {name: 0.5 + torch.rand(size, generator=generator) for name, size in norms.items()}

    def save(self, folder, layout, tokenizer_from=None):
        folder.mkdir(parents=True)
        if layout == "gguf":
            return self._save_gguf(folder / "head.gguf", tokenizer_from)
        sizes = {
            "model_type": "llama",
            "hidden_size": self.width,
            "intermediate_size": INNER,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_DIM,
            "num_hidden_layers": 1,
            "rms_norm_eps": 1e-5,
            "rope_theta": THETA,
            "vocab_size": VOCAB_SIZE,
        }
        own = {"draft_vocab_size": len(self.target_ids), **dict.fromkeys(self.options, True)}
        own |= {"eagle_aux_hidden_state_layer_ids": self.taps}
        nested = {"speculators_model_type": "eagle3", "transformer_layer_config": sizes, "target_hidden_size": 64}
        (folder / "config.json").write_text(json.dumps(own | (sizes if layout == "safeailab" else nested)))
        layer = "midlayer." if layout == "safeailab" else "layers.0."
        tensors = {name.replace("layer.", layer) + ".weight": weight for name, weight in self.weights.items()}
        if self.vocabulary:
            tensors["d2t"] = self.target_ids - torch.arange(len(self.target_ids))
            tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), self.target_ids)
        save_file(tensors, folder / "model.safetensors")
        return folder

    def _save_gguf(self, path, tokenizer_from):
        writer = gguf.GGUFWriter(path, "eagle3")
        keys = {
            "block_count": 1,
            "context_length": 2048,
            "embedding_length": self.width,
            "feed_forward_length": INNER,
            "attention.head_count": HEADS,
            "attention.head_count_kv": KV_HEADS,
            "attention.key_length": HEAD_DIM,
            "attention.value_length": HEAD_DIM,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_count": HEAD_DIM,
            "rope.freq_base": THETA,
            "vocab_size": VOCAB_SIZE,
            "target_hidden_size": 64,
            **dict.fromkeys(self.options, True),
        }
        for key, value in keys.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"eagle3.{key}", value, kind)
        writer.add_array("eagle3.target_layers", list(self.taps))
        for name, field in gguf.GGUFReader(tokenizer_from).fields.items() if tokenizer_from else ():
            if name.startswith("tokenizer."):
                writer.add_key_value(name, field.contents(), *field.types)
        for name, weight in self.weights.items():
            if name.endswith(("q_proj", "k_proj")):
                weight = weight.unflatten(0, (-1, 2, HEAD_DIM // 2)).transpose(1, 2).flatten(0, 2)
            writer.add_tensor(_GGUF_NAMES.get(name, name) + ".weight", weight.numpy())
        if self.vocabulary:
            writer.add_tensor("d2t", self.target_ids.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def _norm(self, x, name):
        return torch.rms_norm(x, x.shape[-1:], self.weights[name], 1e-5)

    def _layer(self, embedded, states):
        def project(x, name):
            return x @ self.weights[f"layer.{name}_proj"].T

        def heads(x, rotated=True):
            x = x.unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
            angles = torch.outer(torch.arange(len(states)), THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))
            turned = torch.complex(*x.chunk(2, dim=2)) * torch.polar(torch.ones(()), angles)
            return torch.cat([turned.real, turned.imag], dim=2) if rotated else x

        normed = self._norm(states, "layer.hidden_norm")
        pair = torch.cat([self._norm(embedded, "layer.input_layernorm"), normed], dim=1)
        q, k, v = (heads(project(pair, f"self_attn.{part}"), part != "v") for part in "qkv")
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = normed if "norm_before_residual" in self.options else states
        x = x + project(mixed.transpose(0, 1).flatten(1), "self_attn.o")
        inner = self._norm(x, "layer.post_attention_layernorm")
        return x + project(functional.silu(project(inner, "mlp.gate")) * project(inner, "mlp.up"), "mlp.down")

    def reference(self, target_folder):
        """Gives draft_logits(text, draft): the logits behind each token of the draft, by the target's ids."""
        target = reference_model(target_folder)
        target.model.norm, layers = torch.nn.Identity(), target.config.num_hidden_layers
        embedding = self.weights.get("embed_tokens", target.get_input_embeddings().weight)

        @torch.no_grad()
        def draft_logits(text, draft):
            stream = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
            taps = [stream[index][0] for index in self.taps or (2, layers // 2, layers - 3)]
            if "fc_norm" in self.options:
                taps = [self._norm(tap, f"fc_norm.{i}") for i, tap in enumerate(taps)]
            joined = torch.cat(taps, dim=1)
            states = (self._norm(joined, "input_norm") if "norm_before_fc" in self.options else joined) @ self.weights[
                "fc"
            ].T
            logits = torch.full((len(draft), VOCAB_SIZE), -torch.inf)
            for depth in range(len(draft)):
                out = self._layer(embedding[[*text[1:], *draft[:depth]]], states)[-1:]
                final = self._norm(out, "norm")
                logits[depth, self.target_ids] = self.weights.get("lm_head", target.lm_head.weight) @ final[0]
                states = torch.cat([states, final if "norm_output" in self.options else out])
            return logits.numpy()

        return draft_logits
