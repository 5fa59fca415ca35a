"""Records a network's operations in a native program."""

from collections.abc import Callable, Sequence

import numpy as np

from forerun import _native
from forerun._native import Value
from forerun.backends.file_table import FileTable
from forerun.backends.graph import Activation, DeltaRule, Expert, Gating, Linear, Routing, SelectiveScan
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import Floats, WeightType

NO_FLOATS: Floats = np.empty(0, np.float32)


def _listed(vector: Tensor | None) -> list[float]:
    return [float(value) for value in vector.floats()] if vector else []


class NativeOps:
    """Implements Ops. Matrices are only described here, and filled once all are known."""

    def __init__(
        self,
        program: _native.Program,
        matrix: Callable[[Tensor], _native.Matrix],
        outputs: Sequence[str],
        kv_type: str,
        kv_layers: Sequence[tuple[int, int]],
    ) -> None:
        self._program, self._matrix, self._outputs = program, matrix, outputs
        self._kv_type = WeightType[kv_type.upper()]
        self.kv_layers = list(kv_layers)  # heads, and the width of a row of one
        self.file_table: FileTable | None = None

    def _projection(self, layer: Linear) -> _native.Projection:
        bias = layer.bias.floats() if layer.bias else NO_FLOATS
        return _native.Projection(self._matrix(layer.weight), bias)

    def input(self, width: int) -> Value:
        return self._program.input(width)

    def embed(self, table: Tensor) -> Value:
        return self._program.embed(self._matrix(table))

    def embed_from_file(self, stored: Tensor) -> Value:
        self.file_table = FileTable(stored)
        return self.input(stored.shape[1])

    def rms_norm(self, x: Value, weight: Tensor, epsilon: float) -> Value:
        return self._program.rms_norm(x, weight.floats(), epsilon)

    def layer_norm(self, x: Value, weight: Tensor, bias: Tensor, epsilon: float) -> Value:
        return self._program.layer_norm(x, weight.floats().tolist(), bias.floats().tolist(), epsilon)

    def add(self, x: Value, other: Value) -> Value:
        return self._program.add(x, other)

    def multiply(self, x: Value, other: Value) -> Value:
        return self._program.multiply(x, other)

    def scale(self, x: Value, factor: float) -> Value:
        return self._program.scale(x, factor)

    def cap(self, x: Value, limit: float) -> Value:
        return self._program.cap(x, limit)

    def activate(self, x: Value, kind: Activation) -> Value:
        return self._program.activate(x, kind)

    def linear(self, x: Value, residual: Value, layer: Linear) -> Value:
        return self._program.project(x, [self._projection(layer)], residual)[0]

    def linears(self, x: Value, layers: Sequence[Linear]) -> Sequence[Value]:
        return self._program.project(x, [self._projection(layer) for layer in layers], None)

    def logits(self, x: Value, table: Tensor) -> Value:
        return self._program.logits(x, self._matrix(table))

    def linear_by_head(self, x: Value, weights: Tensor) -> Value:
        return self._program.project_heads(x, [self._matrix(matrix) for matrix in weights.unstacked()])

    def glu(self, x: Value, gate: Linear, up: Linear, activation: Gating) -> Value:
        return self._program.glu(x, self._projection(gate), self._projection(up), activation)

    def experts(
        self,
        x: Value,
        router_logits: Value,
        residual: Value | None = None,
        *,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Gating,
        biases: Expert | None,
    ) -> Value:
        rule = _native.Routing(
            routing.active,
            routing.sigmoid,
            routing.normalize,
            routing.scale,
            routing.groups,
            routing.kept_groups,
            _listed(routing.bias),
            _listed(routing.expert_scales),
        )
        offsets = [each.floats() for each in biases] if biases else [np.empty((len(experts), 0), np.float32)] * 3
        packed = [
            _native.Expert(*map(_native.Projection, map(self._matrix, expert), own))
            for expert, *own in zip(experts, *offsets, strict=True)
        ]
        return self._program.experts(x, router_logits, packed, rule, activation, residual)

    def gate(self, x: Value, gate: Value, activation: Gating) -> Value:
        return self._program.gate(x, gate, activation)

    def split(self, x: Value, widths: Sequence[int]) -> Sequence[Value]:
        return self._program.split(x, widths)

    def concat(self, *parts: Value, runs: int = 1) -> Value:
        return self._program.concat(parts, runs)

    def rope_angles(self, frequencies: Floats, scale: float) -> Value:
        return self._program.rope_angles(frequencies, scale)

    def position_scale(self, interval: int, weight: float) -> Value:
        return self._program.position_scale(interval, weight)

    def rope(self, x: Value, angles: Value, head_dim: int, adjacent: bool) -> Value:
        return self._program.rope(x, angles, head_dim, adjacent)

    def attention(
        self, queries: Value, keys: Value, values: Value, kv_heads: int, scale: float, window: int, sinks: Tensor | None
    ) -> Value:
        self.kv_layers.append((kv_heads, (keys.width + values.width) // kv_heads))
        return self._program.attention(queries, keys, values, kv_heads, scale, self._kv_type, window, _listed(sinks))

    def borrowed_attention(self, queries: Value, layer: int, scale: float) -> Value:
        return self._program.borrowed_attention(queries, layer, scale)

    def past_attention(self, queries: Value, layer: int, scale: float) -> Value:
        return self._program.past_attention(queries, layer, scale)

    def block_attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        layer: int,
        scale: float,
        window: int,
        causal: bool,
        sinks: Tensor | None,
    ) -> Value:
        layer %= len(self.kv_layers)
        return self._program.block_attention(queries, keys, values, layer, scale, window, causal, _listed(sinks))

    def store_keys(self, keys: Value, values: Value, kv_heads: int, window: int) -> None:
        self.kv_layers.append((kv_heads, (keys.width + values.width) // kv_heads))
        self._program.store_keys(keys, values, kv_heads, self._kv_type, window)

    def block_convolve(self, x: Value, corrections: Value, taps: Tensor) -> Value:
        return self._program.block_convolve(x, corrections, taps.floats())

    def latent_attention(self, queries: Value, keys: Value, value_dim: int, scale: float) -> Value:
        self.kv_layers.append((1, keys.width))
        return self._program.latent_attention(queries, keys, value_dim, scale, self._kv_type)

    def choose_keys(self, queries: Value, keys: Value, weights: Value, count: int) -> Value:
        self.kv_layers.append((1, keys.width))
        return self._program.choose_keys(queries, keys, weights, count, self._kv_type)

    def sparse_attention(self, queries: Value, keys: Value, chosen: Value, value_dim: int, scale: float) -> Value:
        self.kv_layers.append((1, keys.width))
        return self._program.sparse_attention(queries, keys, chosen, value_dim, scale, self._kv_type)

    def full_attention(self, queries: Value, keys: Value, values: Value, heads: int) -> Value:
        return self._program.full_attention(queries, keys, values, heads)

    def store(self, x: Value) -> None:
        self.kv_layers.append((1, x.width))
        self._program.store(x, self._kv_type)

    def convolve(self, x: Value, taps: Tensor, bias: Tensor | None, silu: bool) -> Value:
        by_time = np.ascontiguousarray(taps.floats().T)
        return self._program.convolve(x, by_time, bias.floats() if bias else NO_FLOATS, silu)

    def selective_scan(self, vkq: Value, step_logits: Value, scan: SelectiveScan) -> Value:
        rate, step_bias, skip = (each.floats().tolist() for each in (scan.rate, scan.step_bias, scan.skip))
        described = _native.SelectiveScan(scan.groups, scan.key_dim, rate, step_bias, skip)
        return self._program.selective_scan(vkq, step_logits, described)

    def delta_rule(self, qkv: Value, step_logits: Value, strength_logits: Value, rule: DeltaRule) -> Value:
        rate, step_bias = rule.rate.floats().tolist(), rule.step_bias.floats().tolist()
        described = _native.DeltaRule(rule.key_heads, rule.key_dim, rule.key_head_of, rate, step_bias)
        return self._program.delta_rule(qkv, step_logits, strength_logits, described)

    def select(self, x: Value, outputs: Sequence[str]) -> Value:
        return self._program.select(x, sum(1 << self._outputs.index(name) for name in outputs))

    def unselected(self, x: Value, output: str) -> Value:
        return self._program.select(x, _native.UNSELECTED | 1 << self._outputs.index(output))
