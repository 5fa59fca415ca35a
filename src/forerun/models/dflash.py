"""Block heads: DFlash (arXiv:2602.06036), DSpark (arXiv:2607.05147) and DFlash2.

A few Qwen3 layers turn the pending token and some masks into a row for each token of the draft. Their context is
not tokens: each layer's keys and values come straight from a projection of the target's residual stream.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.backends import graph
from forerun.backends.graph import Activation, KvCache, Rows, concat, features, rms_norm
from forerun.backends.recorder import Recording
from forerun.checkpoint.tensor import Tensor
from forerun.errors import ModelError
from forerun.models.auxiliary import DraftHead, Taps
from forerun.models.config import DecoderConfig
from forerun.models.decoder import Activations, Decoder
from forerun.models.gemma3 import Gemma
from forerun.models.head_vocabulary import take_embedding, take_output, take_table
from forerun.models.layers import Mlp, RmsNorm
from forerun.models.rope import Rope, partial_rotary_dim
from forerun.models.settings import Settings
from forerun.models.sliding import SlidingLayers
from forerun.models.weights import Weights

MARKOV = "markov_head.markov_w1.weight"
SELECTOR = "candidate_selector.hidden_projection.weight"
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


class Config(DecoderConfig):
    """Takes settings as dflash_files.py gives them."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_unless("hidden_act", *_ACTIVATIONS)
        settings.refuse_unless("markov_head_type", "vanilla")
        self.activation = _ACTIVATIONS[settings.get("hidden_act", "silu")]
        self.block_size = settings.size("block_size", 16, least=2)
        self.mask_token_id = settings.size("mask_token_id", least=0)
        self.is_causal = settings.flag("is_causal")
        self.sliding_layers = SlidingLayers.listed(settings) or SlidingLayers([])
        self.sliding_window = settings.size("sliding_window") if any(self.sliding_layers.flags) else 0
        self.attention_scale = settings.positive("attention_scale", self.head_dim**-0.5)
        self.value_scale = settings.positive("attention_value_scale", 1)
        self.output_multiplier = settings.positive("output_multiplier", 1)
        is_capped = settings.get("final_logit_softcapping")
        self.final_logit_softcapping = settings.positive("final_logit_softcapping") if is_capped else 0.0
        self.conv_kernel_size = settings.size("conv_kernel_size", 0, least=0)
        self.conv_group_size = settings.size("conv_group_size", 1)
        if self.hidden_size % self.conv_group_size:
            raise settings.invalid("conv_group_size", f"a divisor of {self.hidden_size}")

    def parse_rope(self, settings: Settings) -> Rope:
        if settings.get("rope_type") == "proportional":
            return Rope.proportional(settings, self.head_dim)
        return Rope.parse(settings, partial_rotary_dim(settings.with_defaults(partial_rotary_factor=1), self.head_dim))


class Attention:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        self.config = config
        self.layer = index - config.num_hidden_layers  # the target's pass stores them after its own
        self.window = config.sliding_window if index in config.sliding_layers else 0
        width, heads, head_dim = config.hidden_size, config.num_attention_heads, config.head_dim
        kv_width = config.num_key_value_heads * head_dim
        self.q_proj = weights.linear("q_proj", heads * head_dim, width)
        self.k_proj = weights.linear("k_proj", kv_width, width)
        self.v_proj = weights.linear("v_proj", kv_width, width) if weights.peek("v_proj.weight") else None
        self.o_proj = weights.linear("o_proj", width, heads * head_dim)
        self.q_norm = RmsNorm(config, weights.under("q_norm"), head_dim)
        self.k_norm = RmsNorm(config, weights.under("k_norm"), head_dim)
        self.sinks = weights.take("sinks", heads) if weights.peek("sinks") else None

    def cache(self, x: Rows) -> KvCache:
        config, k = self.config, self.k_proj(x)
        v = self.v_proj(x) if self.v_proj else rms_norm(k, Tensor.ones(config.head_dim), config.rms_norm_eps)
        return KvCache(config.rope(self.k_norm(k), config.head_dim), v, config.num_key_value_heads, self.window)

    def __call__(self, x: Rows) -> Rows:
        config = self.config
        q = config.rope(self.q_norm(self.q_proj(x)), config.head_dim)
        mixed = graph.block_attention(
            q, self.cache(x), self.layer, config.attention_scale, causal=config.is_causal, sinks=self.sinks
        )
        return self.o_proj(mixed) * config.value_scale


class Convolutions:
    """DFlash2 has one along the block on each side of a sublayer. The sublayer's input corrects the taps of both."""

    def __init__(self, config: Config, weights: Weights) -> None:
        width, taps = config.hidden_size, config.conv_kernel_size
        self.sides = weights.take("base_kernel", 2, taps, width).unstacked()
        self.corrections = taps * width // config.conv_group_size
        self.kernel_projection = weights.linear("kernel_projection", 2 * self.corrections, width)

    def around(self, sublayer: Callable[[Rows], Rows], x: Rows) -> Rows:
        before, after = graph.split(self.kernel_projection(x), self.corrections, self.corrections)
        return graph.block_convolve(sublayer(graph.block_convolve(x, before, self.sides[0])), after, self.sides[1])


class Sublayer:
    """Attention or the MLP, with what a head may have around it."""

    def __init__(self, config: Config, weights: Weights, core: Callable[[Rows], Rows], *names: str) -> None:
        norm, convolutions, output_norm = map(weights.under, names)
        self.core = core
        self.norm = RmsNorm(config, norm)
        self.convolutions = Convolutions(config, convolutions) if config.conv_kernel_size else None
        self.output_norm = RmsNorm(config, output_norm) if output_norm.peek("weight") else None

    def __call__(self, x: Rows) -> Rows:
        normed = self.norm(x)
        result = self.convolutions.around(self.core, normed) if self.convolutions else self.core(normed)
        return x + (self.output_norm(result) if self.output_norm else result)


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        self.self_attn = Attention(config, weights.under("self_attn"), index)
        mlp = Mlp(config, weights.under("mlp"), activation=config.activation)
        self.mix = Sublayer(config, weights, self.self_attn, "input_layernorm", "attention_conv", "attention_out_norm")
        self.feed = Sublayer(config, weights, mlp, "post_attention_layernorm", "mlp_conv", "post_feedforward_layernorm")
        self.layer_scalar = weights.take("layer_scalar", 1) if weights.peek("layer_scalar") else None

    def __call__(self, x: Rows) -> Rows:
        x = self.feed(self.mix(x))
        return x * float(self.layer_scalar.floats()[0]) if self.layer_scalar else x


class Markov:
    """DSpark's: a bigram model of low rank, and perhaps the chance that the token will be accepted."""

    def __init__(self, config: Config, weights: Weights, vocab_size: int, rank: int, rows: int | None) -> None:
        self.width = config.hidden_size
        self.w1 = take_table(weights, MARKOV, vocab_size, rank)
        self.w2 = weights.take("markov_head.markov_w2.weight", rows or config.vocab_size, rank)
        self.confidence = None
        if weights.peek("confidence_head.proj.weight"):
            has_bias = bool(weights.peek("confidence_head.proj.bias"))
            self.confidence = weights.linear("confidence_head.proj", 1, self.width + rank, has_bias)

    def record(self) -> Recording:
        previous = graph.embed(self.w1)
        outputs = {"logits": graph.logits(previous, self.w2)}
        if self.confidence:
            outputs["confidence"] = graph.sigmoid(self.confidence(concat(features(self.width), previous)))
        return Recording(outputs)


class Selector:
    """DFlash2's: how well each candidate follows the token before, given the row's state."""

    def __init__(self, config: Config, settings: Settings, weights: Weights, vocab_size: int) -> None:
        self.width, self.vocab_size, rank = config.hidden_size, config.vocab_size, settings.size("selector_rank")
        self.top_k = settings.size("selector_top_k")
        self.predecessors = take_table(weights, "candidate_selector.predecessor_codebook.weight", vocab_size, rank)
        self.successors = weights.take("candidate_selector.successor_codebook.weight", config.vocab_size, rank)
        self.hidden_projection = weights.linear("candidate_selector.hidden_projection", rank, self.width)

    def record(self) -> Recording:
        query = graph.embed(self.predecessors) * self.hidden_projection(features(self.width))
        return Recording({"logits": graph.logits(query, self.successors)})


class BlockHead(DraftHead):
    name = "dflash"

    def __init__(
        self, target: Decoder, settings: Settings, weights: Weights, target_ids: NDArray[np.int64] | None
    ) -> None:
        vocab_size, width, depth = target.config.vocab_size, target.config.hidden_size, target.config.num_hidden_layers
        config = self.config = Config.parse(settings.with_defaults(vocab_size=vocab_size))
        if config.hidden_size != width:
            raise ModelError(f"it reads states of width {config.hidden_size}, not {width}.")
        if config.mask_token_id >= vocab_size:
            raise ModelError(f"its mask token is outside the {vocab_size:,} tokens of the vocabulary.")
        taps = self.tapped_layers = settings.get("target_layers")
        if not (taps and isinstance(taps, list) and all(type(tap) is int and 0 <= tap <= depth for tap in taps)):
            raise ModelError(f"it taps the inputs of the layers {taps!r:.60}, and the model has {depth}.")
        self.target_ids = target_ids
        self.fc = weights.linear("fc", width, len(taps) * width)
        self.hidden_norm = RmsNorm(config, weights.under("hidden_norm"))
        self.embed_tokens = take_embedding(weights, target, width)
        self._has_own_embedding = self.embed_tokens is not target.embed_tokens
        usual_scale = math.sqrt(width) if isinstance(target, Gemma) else 1
        self.embedding_scale = settings.positive("input_embedding_scale", usual_scale)
        self.layers = [Layer(config, weights.under(f"model.layers.{i}"), i) for i in range(config.num_hidden_layers)]
        self.norm = RmsNorm(config, weights.under("model.norm"))
        self.lm_head = take_output(weights, target, width, target_ids)

        self.transition: Markov | Selector | None = None
        self.spec_type = "draft-dflash"
        self.idle_rows = 1  # the pending token's, unless it predicts the next
        if markov := weights.peek(MARKOV):
            rows = None if target_ids is None else len(target_ids)
            self.transition = Markov(config, weights, vocab_size, markov.shape[-1], rows)
            self.spec_type = "draft-dspark"
            self.idle_rows = 0 if settings.flag("sample_from_anchor", True) else 1
        elif weights.peek(SELECTOR):
            self.transition = Selector(config, settings, weights, vocab_size)
            self.spec_type = "draft-dflash2"
        self.tensors = weights.taken

    def taps(self, backbone: Activations) -> Taps:
        context = self.hidden_norm(self.fc(concat(*(backbone.stream[index] for index in self.tapped_layers))))
        return Taps(stored=[layer.self_attn.cache(context) for layer in self.layers])

    @functools.cached_property
    def guests(self) -> Sequence[Recording]:
        embed = graph.embed_from_file if self._has_own_embedding else graph.embed  # a block needs two of its rows
        x = embed(self.embed_tokens) * self.embedding_scale
        for layer in self.layers:
            x = layer(x)
        hidden = self.norm(x)
        block = Recording({"logits": self._logits(hidden), "hidden": hidden})
        return [block, self.transition.record()] if self.transition else [block]

    def _logits(self, hidden: Rows) -> Rows:
        if isinstance(self.transition, Markov):  # it was trained on plain logits
            return graph.logits(hidden, self.lm_head)
        logits = graph.logits(hidden * self.config.output_multiplier, self.lm_head)
        return graph.cap(logits, limit) if (limit := self.config.final_logit_softcapping) else logits
