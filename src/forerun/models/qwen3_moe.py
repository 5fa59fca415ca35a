"""Qwen3-MoE (arXiv:2505.09388): Qwen3 with experts, routed by a softmax, in place of each MLP."""

from forerun.models import qwen3
from forerun.models.config import DecoderConfig, ExpertConfig
from forerun.models.decoder import Decoder
from forerun.models.settings import Settings
from forerun.models.weights import Weights


def build(settings: Settings, weights: Weights) -> Decoder:
    settings.refuse_unless("decoder_sparse_step", 1)
    settings.refuse_unless("mlp_only_layers", [])
    experts = ExpertConfig.parse(settings, "num_experts", norm_topk_prob=bool(settings.get("norm_topk_prob")))
    return Decoder(DecoderConfig.parse(settings, experts=experts), weights, qwen3.attention(settings))
