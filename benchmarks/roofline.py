"""The least time that a piece of work can take on this machine, and how near a measurement comes to it."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from forerun.checkpoint.types import FLOAT_TYPES
from forerun.models.model_spec import ModelSpec
from forerun.runner.kv_sizes import kv_bytes_per_token


class Demand(NamedTuple):
    bytes_read: float = 0
    integer_products: float = 0
    float_products: float = 0


class Shape:
    def __init__(self, model: Path) -> None:
        spec = ModelSpec.open(model, None)
        network, config = spec.network, spec.network.config
        self.step_bytes, self._kv_bytes = spec.backbone.step_bytes(), kv_bytes_per_token(spec, "f16")
        experts = getattr(config, "experts", None)
        routed = experts.num_experts_per_tok / experts.num_local_experts if experts else 1
        tables = {network.embed_tokens, network.lm_head, *spec.backbone.left_in_files}
        inner = [tensor for tensor in network.tensors if tensor not in tables]
        self._weights = sum(math.prod(t.shape) * (routed if ".experts." in t.name else 1) for t in inner)
        self._output_weights = math.prod(network.lm_head.shape)
        self._is_float = max(inner, key=lambda tensor: tensor.nbytes).type in FLOAT_TYPES
        # Each query head of a group takes one product for each cached number.
        self._attention = self._kv_bytes / 2 * config.num_attention_heads / config.num_key_value_heads

    def one_pass(self, rows: float, scored_rows: float, depth: float = 0) -> Demand:
        read, attention = self.step_bytes + depth * self._kv_bytes, rows * (depth + rows / 2) * self._attention
        products = rows * self._weights + scored_rows * self._output_weights
        return Demand(read, 0, products + attention) if self._is_float else Demand(read, products, attention)


def binding(demands: Sequence[Demand], seconds: Sequence[float], machine: Mapping[str, Sequence[float]]) -> str:
    """For each turn, its work and its time. Memory and arithmetic can overlap, so the slower of them is the limit."""
    turns = list(zip(demands, seconds, machine["bandwidth"], machine["integer"], machine["float"], strict=True))
    memory = statistics.median(work.bytes_read / bandwidth / spent for work, spent, bandwidth, _, _ in turns)
    arithmetic = statistics.median(
        (work.integer_products / integer + work.float_products / floats) / spent
        for work, spent, _, integer, floats in turns
    )
    return f"memory, {memory:.0%}" if memory > arithmetic else f"arithmetic, {arithmetic:.0%}"
