"""Qwen2 and Qwen2.5 (arXiv:2407.10671): Llama with biases on the queries, keys and values."""

from functools import partial

from forerun.models.config import DecoderConfig
from forerun.models.decoder import Decoder
from forerun.models.layers import Attention
from forerun.models.settings import Settings
from forerun.models.weights import Weights


def build(settings: Settings, weights: Weights) -> Decoder:
    return Decoder(DecoderConfig.parse(settings), weights, partial(Attention, qkv_bias=True))
