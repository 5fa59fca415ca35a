"""The mixture-of-experts block that families share."""

from forerun.backends.ops import Expert, Ops, Routing, Rows
from forerun.models.config import DecoderConfig, ExpertConfig
from forerun.models.layers import Mlp
from forerun.models.weights import Weights


class Moe:
    def __init__(self, config: DecoderConfig, moe: ExpertConfig, weights: Weights, name: str) -> None:
        self.gate = weights.linear(f"{name}.gate", moe.num_local_experts, config.hidden_size)
        self.routing = Routing(
            active=moe.num_experts_per_tok,
            sigmoid=moe.sigmoid,
            normalize=moe.norm_topk_prob,
            scale=moe.routed_scaling_factor,
            groups=moe.n_group,
            kept_groups=moe.topk_group,
            bias=weights.take(f"{name}.gate.e_score_correction_bias", moe.num_local_experts) if moe.sigmoid else None,
        )
        inner = moe.moe_intermediate_size
        mlps = (Mlp(config, weights, f"{name}.experts.{i}", inner=inner) for i in range(moe.num_local_experts))
        self.experts = [Expert(mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight) for mlp in mlps]
        shared = inner * moe.n_shared_experts
        self.shared_experts = Mlp(config, weights, f"{name}.shared_experts", inner=shared) if shared else None

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows:
        if self.shared_experts:
            residual = self.shared_experts(ops, x, residual)
        return ops.experts(x, ops.linear(x, self.gate), self.experts, self.routing, residual)
