"""Random DFlash, DSpark and DFlash2 heads as their makers save them, and their arithmetic in plain PyTorch."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file
from torch.nn import functional

from support.head_files import size_keys, write_head
from support.tiny import VOCAB_SIZE, reference_model

_SIZES = {
    "model_type": "qwen3",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
}
_ARCHITECTURES = {"dflash": "DFlashDraftModel", "dspark": "Qwen3DSparkModel", "dflash2": "DFlash2DraftModel"}
MASK, TAPS, GROUP, TOP_K = 399, 2, 16, 4


@dataclass
class BlockHead:
    kind: str = "dflash"
    outputs_tapped: tuple = (0, 1)
    block_size: int = 6
    window: int = 0  # of its first layer
    causal: bool = False
    from_anchor: bool = True
    vocabulary: tuple | None = None
    extras: tuple = ()  # of "embedding", "sinks" and "no confidence"
    rank: int = 32
    sizes: dict = field(default_factory=dict)

    def __post_init__(self):
        self.sizes = sizes = _SIZES | self.sizes
        d, inner, head_dim, vocab = (
            sizes[key] for key in ("hidden_size", "intermediate_size", "head_dim", "vocab_size")
        )
        queries, keys = sizes["num_attention_heads"] * head_dim, sizes["num_key_value_heads"] * head_dim
        self.target_ids = torch.tensor(self.vocabulary or range(vocab))
        layer = {
            **{f"self_attn.{part}_proj.weight": (rows, d) for part, rows in (("q", queries), ("k", keys), ("v", keys))},
            **{f"self_attn.{part}_norm.weight": (head_dim,) for part in "qk"},
            **{f"mlp.{part}_proj.weight": (inner, d) for part in ("gate", "up")},
            **{f"{part}_layernorm.weight": (d,) for part in ("input", "post_attention")},
            "self_attn.o_proj.weight": (d, queries),
            "mlp.down_proj.weight": (d, inner),
        }
        shapes = {"fc.weight": (d, len(self.outputs_tapped) * d), "hidden_norm.weight": (d,), "norm.weight": (d,)}
        if "sinks" in self.extras:
            layer["self_attn.attention_sink_bias"] = (sizes["num_attention_heads"],)
        if "embedding" in self.extras:
            shapes["embed_tokens.weight"] = (vocab, d)
        if self.vocabulary:
            shapes["lm_head.weight"] = (len(self.target_ids), d)
        if self.kind == "dspark":
            shapes["markov_head.markov_w1.weight"] = (vocab, self.rank)
            shapes["markov_head.markov_w2.weight"] = (len(self.target_ids), self.rank)
            if "no confidence" not in self.extras:
                shapes |= {"confidence_head.proj.weight": (1, d + self.rank), "confidence_head.proj.bias": (1,)}
        if self.kind == "dflash2":
            shapes |= {
                f"candidate_selector.{part}_codebook": (vocab, self.rank) for part in ("predecessor", "successor")
            }
            shapes["candidate_selector.hidden_projection.weight"] = (self.rank, d)
            for conv in ("attention_conv", "mlp_conv"):
                layer |= {
                    f"{conv}.base_kernel": (2, TAPS, d),
                    f"{conv}.kernel_projection.weight": (2 * TAPS * d // GROUP, d),
                }
        shapes |= {
            f"layers.{i}.{name}": shape for i in range(sizes["num_hidden_layers"]) for name, shape in layer.items()
        }
        generator = torch.Generator().manual_seed(7)

        def random(name, shape):
            if len(shape) != 2:
                return 0.5 + torch.rand(shape, generator=generator)
            is_a_table = "markov_w1" in name or "codebook" in name  # large, so that the token before matters
            return torch.randn(shape, generator=generator) * (2 if is_a_table else shape[1] ** -0.5)

        self.weights = {name: random(name, shape) for name, shape in shapes.items()}
        self.slides = [bool(self.window) and not index for index in range(sizes["num_hidden_layers"])]
        self.idle_rows = int(self.kind != "dspark" or not self.from_anchor)
        self.dflash2 = {}
        if self.kind == "dflash2":
            self.dflash2 = {
                "conv_kernel_size": TAPS,
                "conv_group_size": GROUP,
                "selector_rank": self.rank,
                "selector_top_k": TOP_K,
            }

    def save(self, path, tokenizer_from=None):
        if path.suffix == ".gguf":
            return self._save_gguf(path, tokenizer_from)
        kinds = ["sliding_attention" if slides else "full_attention" for slides in self.slides]
        sizes = self.sizes | {
            "use_sliding_window": bool(self.window),
            "sliding_window": self.window or 7,
            "layer_types": kinds,
        }
        own = {"mask_token_id": MASK, "target_layer_ids": self.outputs_tapped}
        if self.kind != "dspark":
            config = sizes | {"dflash_config": own | self.dflash2}
        elif self.from_anchor:
            config = sizes | own
        else:  # the layout of the speculators library
            inputs = [index + 1 for index in self.outputs_tapped]
            config = {"transformer_layer_config": sizes, "mask_token_id": MASK, "aux_hidden_state_layer_ids": inputs}
        config |= {"architectures": [_ARCHITECTURES[self.kind]], "block_size": self.block_size}
        config |= {"is_causal": True} if self.causal else {}
        tensors = dict(self.weights)
        if self.vocabulary:
            config["draft_vocab_size"] = len(self.target_ids)
            tensors["d2t"] = self.target_ids - torch.arange(len(self.target_ids))
        path.mkdir(parents=True)
        (path / "config.json").write_text(json.dumps(config))
        save_file(tensors, path / "model.safetensors")
        return path

    def _save_gguf(self, path, tokenizer_from):
        keys = size_keys(self.sizes) | self.dflash2
        keys |= dict.fromkeys(("attention.key_length", "attention.value_length"), self.sizes["head_dim"])
        keys |= {
            "rope.freq_base": self.sizes["rope_theta"],
            "block_size": self.block_size,
            "target_layers": [index + 1 for index in self.outputs_tapped],
            "tokenizer.ggml.mask_token_id": MASK,
            "attention.causal": self.causal or None,
            "attention.sliding_window": self.window or None,
            "attention.sliding_window_pattern": self.slides if self.window else None,
            "sample_from_anchor": self.from_anchor if self.kind == "dspark" else None,
        }
        tensors = self.weights | ({"d2t": self.target_ids} if self.vocabulary else {})
        return write_head(path, "dflash", keys, tensors, tokenizer_from)

    def _norm(self, x, name):
        return torch.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], 1e-5)

    def _project(self, x, name):
        return x @ self.weights[f"{name}.weight"].T

    def _attention(self, x, context, index):
        own, dim = f"layers.{index}.self_attn", self.sizes["head_dim"]
        both, places = torch.cat([context, x]), torch.arange(len(context) + len(x))
        q, k, v = (self._project(both, f"{own}.{part}_proj").unflatten(1, (-1, dim)).transpose(0, 1) for part in "qkv")
        turns = torch.polar(
            torch.ones(()), torch.outer(places, self.sizes["rope_theta"] ** -(torch.arange(0, dim, 2) / dim))
        )
        q, k = (
            torch.complex(*self._norm(part, f"{own}.{name}_norm").chunk(2, 2)) * turns
            for part, name in ((q, "q"), (k, "k"))
        )
        k, v = (part.repeat_interleave(len(q) // len(k), 0) for part in (k, v))
        scores = (q[:, len(context) :] @ k.conj().mT).real * dim**-0.5
        distances = places[len(context) :, None] - places
        hidden = (self.causal & (distances < 0)) | (self.slides[index] & (distances >= self.window))
        sinks = self.weights.get(f"{own}.attention_sink_bias", torch.full((len(q),), -torch.inf))
        scores = torch.cat([scores.masked_fill(hidden, -torch.inf), sinks[:, None, None].expand(-1, len(x), 1)], 2)
        return self._project((scores.softmax(2)[..., :-1] @ v).transpose(0, 1).flatten(1), f"{own}.o_proj")

    def _mlp(self, x, context, index):
        gate, up = (self._project(x, f"layers.{index}.mlp.{part}_proj") for part in ("gate", "up"))
        return self._project(functional.silu(gate) * up, f"layers.{index}.mlp.down_proj")

    def _convolved(self, x, normed, conv, side):
        if self.kind != "dflash2":
            return x
        corrections = self._project(normed, f"{conv}.kernel_projection").view(len(x), 2, TAPS, -1)[:, side]
        taps = self.weights[f"{conv}.base_kernel"][side] + corrections.repeat_interleave(GROUP, 2)
        return sum(taps[:, tap] * functional.pad(x, (0, 0, tap, 0))[: len(x)] for tap in range(TAPS))

    def final_states(self, embedded, taps):
        x, context = embedded, self._norm(self._project(taps, "fc"), "hidden_norm")
        for index in range(self.sizes["num_hidden_layers"]):
            for core, norm, conv in ((self._attention, "input", "attention"), (self._mlp, "post_attention", "mlp")):
                normed, conv = self._norm(x, f"layers.{index}.{norm}_layernorm"), f"layers.{index}.{conv}_conv"
                x = x + self._convolved(core(self._convolved(normed, normed, conv, 0), context, index), normed, conv, 1)
        return self._norm(x, "norm")

    def _after(self, previous, state, logits):
        """The row, and the head's confidence if it has any."""
        row, weights, confidence = torch.full((VOCAB_SIZE,), -torch.inf), self.weights, None
        row[self.target_ids] = logits
        if self.kind == "dspark":
            code = weights["markov_head.markov_w1.weight"][previous]
            row[self.target_ids] += self._project(code, "markov_head.markov_w2")
            if "no confidence" not in self.extras:
                logit = self._project(torch.cat([state, code]), "confidence_head.proj")
                confidence = float((logit + weights["confidence_head.proj.bias"]).sigmoid())
        if self.kind == "dflash2":
            query = weights["candidate_selector.predecessor_codebook"][previous]
            query = query * self._project(state, "candidate_selector.hidden_projection")
            shifted = row + weights["candidate_selector.successor_codebook"] @ query
            row = shifted.masked_fill(row < row.topk(TOP_K).values[-1], -torch.inf)
        return row.numpy(), confidence

    def reference(self, target_folder, final_states=None):
        """Gives draft_rows(text, draft): the logits and the confidence behind each token of the draft."""
        target = reference_model(target_folder)
        target.model.norm = torch.nn.Identity()
        embedding = self.weights.get("embed_tokens.weight", target.get_input_embeddings().weight)
        scale = self.sizes["hidden_size"] ** 0.5 if target.config.model_type.startswith("gemma") else 1

        @torch.no_grad()
        def draft_rows(text, draft):
            stream = target(torch.tensor([text[:-1]]), output_hidden_states=True, use_cache=False).hidden_states
            taps = torch.cat([stream[index + 1][0] for index in self.outputs_tapped], 1)
            block = scale * embedding[[text[-1], *[MASK] * (len(draft) + self.idle_rows - 1)]]
            states = (final_states or self.final_states)(block, taps)[self.idle_rows :]
            logits = states @ self.weights.get("lm_head.weight", target.lm_head.weight).T
            return list(map(self._after, (text[-1], *draft), states, logits))

        return draft_rows
