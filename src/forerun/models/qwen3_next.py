"""Qwen3-Next: the design that Qwen3.5-MoE took over. It stores DeltaNet's projections fused, key head by key head."""

from dataclasses import replace
from typing import Any

import numpy as np

from forerun.backends.graph import Linear
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.gguf_keys import GgufKeys
from forerun.checkpoint.tensor import Tensor
from forerun.models import qwen3, qwen3_5
from forerun.models.config import DecoderConfig
from forerun.models.delta_net import DeltaNetConfig, GatedDeltaNet
from forerun.models.family import Advice, Family
from forerun.models.layers import unfused
from forerun.models.settings import Settings
from forerun.models.weights import Weights


class Config(qwen3_5.MoeConfig):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_unless("decoder_sparse_step", 1)
        settings.refuse_unless("norm_topk_prob", True)

    def gguf_settings(self, head_layers: int) -> dict[str, Any]:
        return DecoderConfig.gguf_settings(self, head_layers) | self.delta_net.gguf_settings(self, head_layers)

    def gguf_tensor(self, tensor: Tensor) -> Tensor:
        return tensor


def _gathered(fused: Tensor, key_heads: int, *widths: int) -> Tensor:
    """Each key head has a run of rows of these widths. This puts the like runs together."""
    by_head = np.arange(fused.shape[0]).reshape(key_heads, -1)
    return fused.reordered(np.concatenate([part.ravel() for part in np.split(by_head, np.cumsum(widths)[:-1], 1)]))


class FusedDeltaNet(GatedDeltaNet):
    def gates(self, weights: Weights, sizes: DeltaNetConfig, width: int) -> list[Linear]:
        heads, key_heads = sizes.linear_num_value_heads, sizes.linear_num_key_heads
        fused = weights.take("in_proj_ba.weight", 2 * heads, width)
        return unfused(Linear(_gathered(fused, key_heads, heads // key_heads, heads // key_heads)), heads, heads)


class Layer(qwen3_5.Layer):
    delta_net = FusedDeltaNet


def _fix_up(checkpoint: Checkpoint) -> Checkpoint:
    """Folders, and the first GGUF files, also fuse the queries, keys and values with the output's gate."""
    checkpoint = qwen3_5.fix_up(checkpoint)
    sizes = DeltaNetConfig.parse(Settings(checkpoint.config, checkpoint.name))
    key_heads, key_dim = sizes.linear_num_key_heads, sizes.linear_key_head_dim
    values = sizes.linear_num_value_heads * sizes.linear_value_head_dim
    qkv = 2 * key_heads * key_dim + values
    tensors = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(".in_proj_qkvz.weight") and tensor.shape[0] == qkv + values:
            rows = _gathered(tensors.pop(name), key_heads, key_dim, key_dim, values // key_heads, values // key_heads)
            for part, weight in (("qkv", rows.rows(0, qkv)), ("z", rows.rows(qkv, values))):
                tensors[name.replace("qkvz", part)] = weight.renamed(name.replace("qkvz", part))
    return replace(checkpoint, tensors=tensors)


def _read_gguf(keys: GgufKeys, config: dict[str, Any]) -> dict[str, Any]:
    keys.left.setdefault("ssm.v_head_reordered", False)
    return qwen3_5.MOE_GGUF.read(keys, config)


def _from_ollama(metadata: dict[str, Any]) -> dict[str, Any]:
    """It names Qwen3.5's splitting rule, which keeps combining marks in their words."""
    return metadata | {"tokenizer.ggml.pre": "qwen2"} if metadata.get("tokenizer.ggml.pre") == "qwen35" else metadata


_GGUF = replace(
    qwen3_5.MOE_GGUF,
    architecture="qwen3next",
    model_type="qwen3_next",
    read=_read_gguf,
    tensor_names={
        **qwen3_5.MOE_GGUF.tensor_names,
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_in": "linear_attn.in_proj_qkvz",
    },
    from_ollama=_from_ollama,
    ollama_alias=("qwen35moe", "ssm_ba"),
)
FAMILIES = [
    Family(
        "qwen3_next",
        Config,
        Layer,
        _GGUF,
        defaults={"head_dim": 256, "partial_rotary_factor": 0.25},
        fix_up=_fix_up,
        # Qwen3-Coder-Next writes its calls in tags.
        advice=[Advice({"temperature": 1.0, "top_p": 0.95, "top_k": 40}, ("<function=",)), *qwen3.ADVICE],
    )
]
