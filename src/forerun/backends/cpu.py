"""Records a network's operations once; native code then replays them in one call for each step."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from forerun import _native
from forerun._native import Value
from forerun.backends.ops import Expert, Linear, Network, Routing, Segment
from forerun.checkpoint.tensor import Floats, Tensor, WeightType
from forerun.errors import ArgumentError


def instruction_set() -> str:
    """The fastest that this CPU runs, unless FORERUN_ISA names another."""
    supported = _native.instruction_sets()
    name = os.environ.get("FORERUN_ISA") or supported[0]
    if name not in supported:
        raise ArgumentError(f"FORERUN_ISA is {name!r}, but this CPU runs only: {', '.join(supported)}.")
    return name


class _Recorder:
    """Implements Ops. Matrices are only allocated here, and filled once all are known."""

    def __init__(self, program: _native.Program, isa: str, outputs: Sequence[str], kv_type: str) -> None:
        self._program, self._isa, self._outputs = program, isa, outputs
        self._kv_type = WeightType[kv_type.upper()]
        self._arena = _native.Arena()
        self.matrices: dict[Tensor, _native.Matrix] = {}

    def _matrix(self, tensor: Tensor) -> _native.Matrix:
        if tensor not in self.matrices:
            self.matrices[tensor] = _native.Matrix(self._arena, self._isa, tensor.type, *tensor.shape)
        return self.matrices[tensor]

    def _projection(self, layer: Linear) -> _native.Projection:
        bias = layer.bias.floats() if layer.bias else np.empty(0, np.float32)
        return _native.Projection(self._matrix(layer.weight), bias)

    def embed(self, table: Tensor) -> Value:
        return self._program.embed(self._matrix(table))

    def rms_norm(self, x: Value, weight: Tensor, epsilon: float) -> Value:
        return self._program.rms_norm(x, weight.floats(), epsilon)

    def linear(self, x: Value, layer: Linear, residual: Value | None = None) -> Value:
        return self._program.project(x, [self._projection(layer)], residual)[0]

    def linears(self, x: Value, *layers: Linear) -> Sequence[Value]:
        return self._program.project(x, [self._projection(layer) for layer in layers], None)

    def swiglu(self, x: Value, gate: Linear, up: Linear) -> Value:
        return self._program.swiglu(x, self._projection(gate), self._projection(up))

    def experts(
        self, x: Value, router_logits: Value, experts: Sequence[Expert], routing: Routing, residual: Value
    ) -> Value:
        bias = routing.bias.floats().tolist() if routing.bias else []
        rule = _native.Routing(
            routing.active, routing.sigmoid, routing.normalize, routing.scale, routing.groups, routing.kept_groups, bias
        )
        packed = [_native.Expert(*map(self._matrix, expert)) for expert in experts]
        return self._program.experts(x, router_logits, packed, rule, residual)

    def rope_angles(self, frequencies: Floats) -> Value:
        return self._program.rope_angles(frequencies)

    def rope(self, x: Value, angles: Value, head_dim: int) -> Value:
        return self._program.rope(x, angles, head_dim)

    def attention(self, queries: Value, keys: Value, values: Value, kv_heads: int, scale: float) -> Value:
        return self._program.attention(queries, keys, values, kv_heads, scale, self._kv_type)

    def select(self, x: Value, *outputs: str) -> Value:
        return self._program.select(x, sum(1 << self._outputs.index(name) for name in outputs))


class CpuProgram:
    def __init__(self, program: _native.Program, widths: Mapping[str, int]) -> None:
        self._program, self._widths = program, widths

    def run(self, segments: Sequence[Segment]) -> Mapping[str, Floats]:
        outputs = {
            name: np.empty((sum(segment.wanted.get(name, 0) for segment in segments), width), np.float32)
            for name, width in self._widths.items()
        }
        described = [
            _native.Segment(tokens, position, cached, pages, [wanted.get(name, 0) for name in outputs])
            for tokens, position, cached, pages, wanted in segments
        ]
        self._program.run(described, list(outputs.values()))
        return outputs


class CpuBackend:
    """Its programs, such as a target's and a drafter's, take turns on one thread pool."""

    def __init__(self, threads: int) -> None:
        self._isa, self._threads = instruction_set(), threads
        try:
            self._pool = _native.ThreadPool(threads)
        except RuntimeError as error:
            raise ArgumentError(f"Cannot start {threads} threads ({error}). Set threads (-t) lower.") from None
        self.description = f"{self._isa} kernels, {threads} thread{'s' * (threads > 1)}"

    def load(self, network: Network, kv_type: str, pages: int) -> CpuProgram:
        program = _native.Program(self._isa, self._pool)
        recorder = _Recorder(program, self._isa, network.outputs, kv_type)
        values = network.forward(recorder)
        for name in network.outputs:
            program.add_output(values[name])
        program.finish(pages)
        self._fill(recorder.matrices)
        return CpuProgram(program, {name: values[name].width for name in network.outputs})

    def _fill(self, matrices: Mapping[Tensor, _native.Matrix]) -> None:
        def fill(tensor: Tensor) -> None:
            for rows in tensor.slabs():
                matrices[tensor].pack(rows.start, tensor.read(rows))

        # Reading, converting and packing all release the GIL. More threads would only hold more slabs.
        with ThreadPoolExecutor(min(self._threads, 8)) as executor:
            list(executor.map(fill, matrices))
