"""GLM-4.5 and 4.6 (arXiv:2508.06471): sigmoid-routed and shared experts, and RoPE on part of each head."""

from functools import partial

from forerun.models.config import DecoderConfig, ExpertConfig, Settings
from forerun.models.decoder import Decoder
from forerun.models.layers import Attention
from forerun.models.weights import Weights


def build(settings: Settings, weights: Weights) -> Decoder:
    experts = ExpertConfig.parse(
        settings,
        "n_routed_experts",
        sigmoid=True,
        norm_topk_prob=bool(settings.get("norm_topk_prob", True)),
        routed_scaling_factor=settings.positive("routed_scaling_factor", 1),
        n_group=settings.size("n_group", 1),
        topk_group=settings.size("topk_group", 1),
        n_shared_experts=settings.size("n_shared_experts", 1, least=0),
        first_k_dense_replace=settings.size("first_k_dense_replace", 1, least=0),
    )
    config = DecoderConfig.parse(settings, default_rms_eps=1e-5, default_rotary_share=0.5, experts=experts)
    # The layers after the backbone are its draft head, which changes no output.
    for index in range(settings.size("num_nextn_predict_layers", 1, least=0)):
        if not weights.skip_module(f"model.layers.{config.num_hidden_layers + index}"):
            break
    bias, qk_norm = bool(settings.get("attention_bias")), bool(settings.get("use_qk_norm"))
    return Decoder(config, weights, partial(Attention, qkv_bias=bias, qk_norm=qk_norm))
