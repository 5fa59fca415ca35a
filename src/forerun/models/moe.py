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
        shared = moe.shared_expert_intermediate_size or inner * moe.n_shared_experts
        self.shared_experts = Mlp(config, weights, f"{name}.shared_experts", inner=shared) if shared else None
        gated = moe.shared_expert_intermediate_size > 0
        self.shared_expert_gate = weights.linear(f"{name}.shared_expert_gate", 1, config.hidden_size) if gated else None

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows:
        if shared := self.shared_experts:
            inner = ops.swiglu(x, shared.gate_proj, shared.up_proj)
            if self.shared_expert_gate:
                inner = ops.gate(inner, ops.linear(x, self.shared_expert_gate))
            residual = ops.linear(inner, shared.down_proj, residual)
        return ops.experts(x, ops.linear(x, self.gate), self.experts, self.routing, residual)
