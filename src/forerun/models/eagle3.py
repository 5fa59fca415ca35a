"""EAGLE-3 (Li et al., arXiv:2503.01840): one layer that drafts from three taps on the target's residual stream.

Row i pairs the fused taps of position i with token i + 1, and predicts token i + 2. To go deeper,
the layer's own output stands in for the taps.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.backends.graph import Rows, concat, embed, features, logits
from forerun.backends.recorder import Recording
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.gguf_layout import GgufLayout
from forerun.errors import ModelError
from forerun.models.auxiliary import DraftHead, Taps
from forerun.models.config import DecoderConfig
from forerun.models.decoder import Activations, Decoder
from forerun.models.head_vocabulary import pop_target_ids, take_embedding, take_output
from forerun.models.layers import Attention, Mlp, RmsNorm
from forerun.models.settings import Settings
from forerun.models.weights import Weights

GGUF = GgufLayout(
    "eagle3",
    "eagle3",
    keys={key: key for key in ("target_hidden_size", "norm_before_residual", "norm_before_fc")},
    read=lambda keys, config: {"eagle_aux_hidden_state_layer_ids": keys.left.pop("target_layers", None)},
    tensor_names={"attn_norm_2": "hidden_norm"},
    adjacent_pairs=True,
)
# From both Hugging Face layouts to the names of a one-layer Llama.
_RENAMES = {
    r"^(model\.)?(midlayer|layers\.0)\.": "model.layers.0.",
    r"^(norm|embed_tokens)\.": r"model.\1.",
    r"^model\.fc\.": "fc.",
}


def _tapped_layers(settings: Settings, layers: int) -> list[int]:
    key = "eagle_aux_hidden_state_layer_ids"
    taps = settings.get(key) or [2, layers // 2, layers - 3]
    if not isinstance(taps, list) or len(taps) != 3 or not all(type(tap) is int and 0 <= tap <= layers for tap in taps):
        raise ModelError(f"it taps the layers {taps!r:.60} ({key}), and needs three from 0 to {layers}.")
    return taps


class Eagle3(DraftHead):
    name = "eagle3"
    spec_type = "draft-eagle3"
    lookahead = 1

    def __init__(
        self, target: Decoder, settings: Settings, weights: Weights, target_ids: NDArray[np.int64] | None
    ) -> None:
        vocab_size, tap_width = target.config.vocab_size, target.config.hidden_size
        config = self.config = DecoderConfig.parse(settings.with_defaults(vocab_size=vocab_size, num_hidden_layers=1))
        self.target_ids = target_ids
        width = config.hidden_size
        if (expected := settings.size("target_hidden_size", tap_width)) != tap_width:
            raise ModelError(f"it reads states of width {expected}, not {tap_width}.")
        self.fc = weights.linear("fc", width, 3 * tap_width)
        self.tapped_layers = _tapped_layers(settings, target.config.num_hidden_layers)
        self.input_norm = (
            RmsNorm(config, weights.under("input_norm"), 3 * tap_width) if settings.get("norm_before_fc") else None
        )
        self.fc_norm = [
            RmsNorm(config, weights.under(f"fc_norm.{i}"), tap_width) for i in range(3) if settings.get("fc_norm")
        ]
        self.norm_before_residual = settings.flag("norm_before_residual")
        self.norm_output = settings.flag("norm_output")

        self.embed_tokens = take_embedding(weights, target, width)
        layer = weights.under("model.layers.0")
        self.input_layernorm = RmsNorm(config, layer.under("input_layernorm"))
        self.hidden_norm = RmsNorm(config, layer.under("hidden_norm"))
        self.self_attn = Attention(config, layer.under("self_attn"), config.rope, input_width=2 * width)
        self.post_attention_layernorm = RmsNorm(config, layer.under("post_attention_layernorm"))
        self.mlp = Mlp(config, layer.under("mlp"))
        self.norm = RmsNorm(config, weights.under("model.norm"))
        self.lm_head = take_output(weights, target, width, target_ids)
        self.tensors = weights.taken

    def taps(self, backbone: Activations) -> Taps:
        """The target fuses them in its own pass, so that a third as many floats leave it."""
        taps = [backbone.stream[index] for index in self.tapped_layers]
        if self.fc_norm:
            taps = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        joined = concat(*taps)
        return Taps({"fused_taps": self.fc(self.input_norm(joined) if self.input_norm else joined)})

    @functools.cached_property
    def networks(self) -> Sequence[Recording]:
        return [self.record(self.self_attn)]

    def record(self, mix: Callable[[Rows], Rows]) -> Recording:
        state = features(self.config.hidden_size)
        normed = self.hidden_norm(state)
        pair = concat(self.input_layernorm(embed(self.embed_tokens)), normed)
        x = (normed if self.norm_before_residual else state) + mix(pair)
        x = x + self.mlp(self.post_attention_layernorm(x))
        final = self.norm(x)
        return Recording({"logits": logits(final, self.lm_head), "hidden": final if self.norm_output else x})


def is_eagle3(checkpoint: Checkpoint) -> bool:
    """Their configs name several architectures, a plain Llama among them."""
    return any(re.search(r"(midlayer|layers\.0)\.hidden_norm\.weight$", name) for name in checkpoint.tensors)


def read_eagle3(checkpoint: Checkpoint) -> tuple[Checkpoint, NDArray[np.int64] | None]:
    """The head, and the target's id for each token of its vocabulary if it has one of its own."""
    config = checkpoint.config
    for key in ("transformer_layer_config", "eagle_config"):
        config = config | (nested if isinstance(nested := config.get(key), dict) else {})
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.renamed(name)
    target_ids = pop_target_ids(tensors, checkpoint)
    return replace(checkpoint, config=config, tensors=tensors), target_ids
