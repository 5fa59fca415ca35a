"""Qwen3 (arXiv:2505.09388): Llama with a norm on each query and key head, before the rotation."""

from forerun.backends.graph import Rows
from forerun.checkpoint.gguf_layout import GgufLayout
from forerun.models import deepseek_v3
from forerun.models.config import DecoderConfig
from forerun.models.family import Advice, Family, Judge
from forerun.models.layers import Attention, Mlp, RmsNorm
from forerun.models.settings import Settings
from forerun.models.weights import Weights


class Config(DecoderConfig):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.attention_bias = settings.flag("attention_bias")


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        bias = config.attention_bias
        self.input_layernorm = RmsNorm(config, weights.under("input_layernorm"))
        self.self_attn = Attention(
            config, weights.under("self_attn"), config.rope, qkv_bias=bias, output_bias=bias, qk_norm=True
        )
        self.post_attention_layernorm = RmsNorm(config, weights.under("post_attention_layernorm"))
        self.mlp = Mlp(config, weights.under("mlp"))

    def __call__(self, x: Rows) -> Rows:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


# The cards warn that greedy decoding repeats without end.
ADVICE = [
    deepseek_v3.R1,
    Advice({"temperature": 0.6, "top_p": 0.95, "top_k": 20}, signs=("<think>",)),
    Advice({"temperature": 0.7, "top_p": 0.8, "top_k": 20}),
]
# The prompt that Qwen3-Reranker was trained on.
_JUDGE = Judge(
    opening="<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n',
    pair="<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}",
    closing="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    instruction="Given a web search query, retrieve relevant passages that answer the query",
    answers=("yes", "no"),
)
FAMILIES = [
    Family(
        "qwen3",
        Config,
        Layer,
        GgufLayout("qwen3", "qwen3"),
        defaults={"head_dim": 128},
        aliases=["qwen3_vl"],
        also_reads=[GgufLayout("qwen3vl", "qwen3")],
        advice=ADVICE,
        judge=_JUDGE,
    )
]
