"""BERT (arXiv:1810.04805), and RoBERTa and XLM-RoBERTa (arXiv:1911.02116), as embedding and reranking models."""

import re
from dataclasses import replace
from typing import Any

from forerun.backends.graph import Activation, Rows, activate
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.gguf_keys import GgufKeys
from forerun.checkpoint.gguf_layout import GgufLayout
from forerun.checkpoint.pipeline import Pipeline, folder_settings, take_dense
from forerun.errors import ModelError
from forerun.models import encoder
from forerun.models.encoder import Attention, Encoder, EncoderConfig, LayerNorm
from forerun.models.family import Family
from forerun.models.settings import Settings
from forerun.models.weights import Weights

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Config(EncoderConfig):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_unless("position_embedding_type", "absolute")
        settings.refuse_unless("hidden_act", *_ACTIVATIONS)
        self.activation = _ACTIVATIONS[settings.get("hidden_act", "gelu")]

    def gguf_settings(self, head_layers: int) -> dict[str, Any]:
        if self.activation != "gelu":
            raise self.not_in_gguf(f"has the activation {self.activation}")
        return super().gguf_settings(head_layers)


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        self.self_attn = Attention(config, weights.under("self_attn"), rope=None, bias=True)
        self.post_attention_layernorm = LayerNorm(config, weights.under("post_attention_layernorm"))
        self.up_proj = weights.linear("mlp.up_proj", config.intermediate_size, config.hidden_size, bias=True)
        self.activation = config.activation
        self.down_proj = weights.linear("mlp.down_proj", config.hidden_size, config.intermediate_size, bias=True)
        self.post_mlp_layernorm = LayerNorm(config, weights.under("post_mlp_layernorm"))

    def __call__(self, x: Rows) -> Rows:
        x = self.post_attention_layernorm(x + self.self_attn(x))
        return self.post_mlp_layernorm(x + self.down_proj(activate(self.up_proj(x), self.activation)))


_USUAL_NAMES = {
    "roberta.": "",
    "bert.": "",
    ".gamma": ".weight",
    ".beta": ".bias",
    **encoder.EMBEDDING_NAMES,
    "encoder.layer.": "model.layers.",
    ".attention.self.query.": ".self_attn.q_proj.",
    ".attention.self.key.": ".self_attn.k_proj.",
    ".attention.self.value.": ".self_attn.v_proj.",
    ".attention.output.dense.": ".self_attn.o_proj.",
    ".attention.output.LayerNorm.": ".post_attention_layernorm.",
    ".intermediate.dense.": ".mlp.up_proj.",
    ".output.dense.": ".mlp.down_proj.",
    ".output.LayerNorm.": ".post_mlp_layernorm.",
}
_UNUSED = re.compile(r"embeddings\.(position|token_type)_ids|pooler\.|cls\.|lm_head\.")  # some are for pretraining


def _fix_up(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.gguf_metadata is not None:
        return _checked_gguf(checkpoint)
    checkpoint = checkpoint.renamed(_USUAL_NAMES)
    tensors = dict(checkpoint.tensors)
    # A reranker reads its first token through two layers, whose names differ between BERT and RoBERTa.
    if scorer := take_dense(tensors, "classifier") + take_dense(tensors, "classifier.out_proj"):
        pooler = take_dense(tensors, "classifier.dense", tanh=True) or take_dense(tensors, "pooler.dense", tanh=True)
        if not pooler:
            raise ModelError(f"{checkpoint.name} classifies tokens. Forerun runs encoders that embed or rerank.")
        if (labels := scorer[-1].weight.shape[0]) > 1:
            raise ModelError(f"{checkpoint.name} gives {labels} scores for a text, and a reranker gives one.")
        pipeline = Pipeline(folder_settings(checkpoint.path, checkpoint.config), pooler + scorer, ranks=True)
        checkpoint = replace(checkpoint, pipeline=pipeline.with_settings(pooling="cls"))
    used = {name: tensor for name, tensor in tensors.items() if not _UNUSED.match(name)}
    return encoder.with_default_pipeline(replace(checkpoint, tensors=used))


def _checked_gguf(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.pipeline and [layer.tanh for layer in checkpoint.pipeline.dense] == [False]:
        raise ModelError(
            f"{checkpoint.name} lacks its pooler, which llama.cpp's converter drops, so its scores would be wrong. "
            "Run the model's Hugging Face folder, or write it with `forerun convert`."
        )
    return encoder.with_default_pipeline(checkpoint)


def _fix_up_roberta(checkpoint: Checkpoint) -> Checkpoint:
    """It numbers positions from after its padding token's id."""
    checkpoint = _fix_up(checkpoint)
    first = Settings(checkpoint.config, checkpoint.name).size("pad_token_id", 1, least=0) + 1
    if not (table := checkpoint.tensors.get("model.embed_positions.weight")) or table.shape[0] <= first:
        return checkpoint  # for the model to refuse
    table = table.rows(first, table.shape[0] - first)
    config = checkpoint.config | {"max_position_embeddings": table.shape[0]}
    return replace(checkpoint, config=config, tensors=checkpoint.tensors | {table.name: table})


def _read_gguf(keys: GgufKeys, config: dict[str, Any]) -> dict[str, Any]:
    return {"is_decoder": bool(keys.take("attention.causal"))}


GGUF = GgufLayout(
    "bert",
    "bert",
    keys=encoder.GGUF_KEYS,
    read=_read_gguf,
    tensor_names=encoder.GGUF_NAMES,
    outer_names=encoder.GGUF_OUTER_NAMES,
)
_BERT = Family("bert", Config, Layer, GGUF, defaults={"max_position_embeddings": 512}, decoder=Encoder, fix_up=_fix_up)
FAMILIES = [_BERT, replace(_BERT, name="xlm-roberta", aliases=["roberta", "camembert"], fix_up=_fix_up_roberta)]
