"""Hands a network's operations over once; native code then replays them in one call for each step."""

import os
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import Value
from forerun.backends.file_table import FileTable
from forerun.backends.graph import Activation, DeltaRule, Expert, Gating, Linear, Routing, SelectiveScan
from forerun.backends.ops import Network, Segment
from forerun.backends.packed import PackedCopies
from forerun.backends.packer import Packer
from forerun.backends.thread_tuner import ThreadTuner, ladder
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import Floats, WeightType
from forerun.errors import ArgumentError
from forerun.system import default_threads

_NO_FLOATS: Floats = np.empty(0, np.float32)
# Memory binds a pass of few rows, such as a draft, and arithmetic a long one, which takes every thread.
_FEW_ROWS, _MANY_ROWS = 8, 64


def instruction_set() -> str:
    """The fastest that this CPU runs, unless FORERUN_ISA names another."""
    supported = _native.instruction_sets()
    name = os.environ.get("FORERUN_ISA") or supported[0]
    if name not in supported:
        raise ArgumentError(f"FORERUN_ISA is {name!r}, but this CPU runs only: {', '.join(supported)}.")
    return name


def _listed(vector: Tensor | None) -> list[float]:
    return [float(value) for value in vector.floats()] if vector else []


class _NativeOps:
    """Implements Ops. Matrices are only described here, and filled once all are known."""

    def __init__(
        self, program: _native.Program, matrix: Callable[[Tensor], _native.Matrix], outputs: Sequence[str], kv_type: str
    ) -> None:
        self._program, self._matrix, self._outputs = program, matrix, outputs
        self._kv_type = WeightType[kv_type.upper()]
        self.kv_layers: list[tuple[int, int]] = []  # heads, and the width of a row of one
        self.file_table: FileTable | None = None

    def _projection(self, layer: Linear) -> _native.Projection:
        bias = layer.bias.floats() if layer.bias else _NO_FLOATS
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
        return self._program.convolve(x, by_time, bias.floats() if bias else _NO_FLOATS, silu)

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


class CpuProgram:
    def __init__(
        self,
        program: _native.Program,
        widths: Mapping[str, int],
        kv_layers: Sequence[tuple[int, int]],
        file_table: FileTable | None,
        pool: _native.ThreadPool,
        thread_counts: list[int],
    ) -> None:
        self._program, self._widths, self._kv_layers = program, widths, kv_layers
        self._file_table = file_table
        self.pool: _native.ThreadPool | None = pool
        self._all_threads = thread_counts[0]
        self._tuners = (ThreadTuner(thread_counts), ThreadTuner(thread_counts))  # for few rows, and for more

    def read_rows(self, layer: int, pages: Sequence[int], slots: NDArray[np.int32]) -> Floats:
        rows = np.empty((*slots.shape, self._kv_layers[layer][1]), np.float32)
        self._program.read_rows(layer, pages, slots, rows)
        return rows

    def write_rows(self, layer: int, pages: Sequence[int], slots: NDArray[np.int32], rows: Floats) -> None:
        self._program.write_rows(layer, pages, slots, rows)

    def attention_mass(self, layer: int, pages: Sequence[int], cached: int, queries: Floats) -> Floats:
        mass = np.empty((self._kv_layers[layer][0], cached), np.float32)
        self._program.attention_mass(layer, pages, cached, queries, mass)
        return mass

    def take_profile(self) -> Mapping[str, float]:
        """The seconds of each kind of operation since the last call. The first call starts the clocks."""
        return self._program.take_profile()

    def copy_page(self, group: int, source: int, destination: int) -> None:
        self._program.copy_page(group, source, destination)

    def copy_state(self, source: int, destination: int) -> None:
        self._program.copy_state(source, destination)

    def dump_page(self, group: int, page: int) -> bytes:
        return self._program.dump_page(group, page)

    def fill_page(self, group: int, page: int, dumped: bytes) -> None:
        self._program.fill_page(group, page, dumped)

    def dump_state(self, slot: int) -> bytes:
        return self._program.dump_state(slot)

    def fill_state(self, slot: int, dumped: bytes) -> None:
        self._program.fill_state(slot, dumped)

    def run(self, segments: Sequence[Segment]) -> Mapping[str, Floats]:
        outputs = {
            name: np.empty((sum(segment.wanted.get(name, 0) for segment in segments), width), np.float32)
            for name, width in self._widths.items()
        }
        described = [
            _native.Segment(
                tokens,
                position,
                tables,
                [wanted.get(name, 0) for name in outputs],
                state,
                shortlist,
                renumbered,
                _NO_FLOATS if queries is None else queries,
            )
            for tokens, position, tables, wanted, state, shortlist, _, renumbered, queries in segments
        ]
        features = [segment.features for segment in segments if segment.features is not None]
        if self._file_table:
            features.append(self._file_table.rows(segments))
        arguments = (described, np.concatenate(features) if features else _NO_FLOATS, list(outputs.values()))
        rows = sum(len(segment.tokens) for segment in segments)
        if rows > _MANY_ROWS:
            self._program.run(*arguments, self._all_threads)
        else:
            tuner, key = self._tuners[rows > _FEW_ROWS], (rows, *map(len, outputs.values()))
            started = time.perf_counter()
            self._program.run(*arguments, tuner.threads(key))
            tuner.record(key, time.perf_counter() - started)
        return outputs


class CpuBackend:
    """Its programs, such as a target's and a drafter's, take turns on one thread pool and share their matrices."""

    def __init__(self, threads: int, pool: _native.ThreadPool | None = None) -> None:
        self._isa = instruction_set()
        try:
            self._pool = pool or _native.ThreadPool(threads)
        except RuntimeError as error:
            raise ArgumentError(f"Cannot start {threads} threads ({error}). Set threads (-t) lower.") from None
        self._threads = threads
        self.packer = Packer(self._isa, threads)
        self.packed_copies: PackedCopies | None = None  # if set, matrices are mapped from them
        self.arithmetic = self._isa
        self.description = f"{self._isa} kernels, {threads} thread{'s' * (threads > 1)}"

    def sibling(self) -> "CpuBackend":
        return CpuBackend(self._threads, self._pool)

    def held_bytes(self, tensor: Tensor) -> int:
        return tensor.nbytes

    def free_memory(self) -> None:
        return None

    def load(self, network: Network, kv_type: str, pages: Sequence[int], states: int = 0) -> CpuProgram:
        program = _native.Program(self._isa, self._pool)
        values = network.forward(ops := _NativeOps(program, self.packer.matrix, network.outputs, kv_type))
        for name in network.outputs:
            program.add_output(values[name])
        program.finish(pages, states)
        self.packer.finish(self.packed_copies)
        widths = {name: values[name].width for name in network.outputs}
        counts = ladder(self._threads, default_threads())
        return CpuProgram(program, widths, ops.kv_layers, ops.file_table, self._pool, counts)
