"""Hands a network's operations over once; native code then replays them in one call for each step."""

import os
import time
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.cpu_ops import NO_FLOATS, NativeOps
from forerun.backends.file_table import FileTable
from forerun.backends.ops import Network, Program, Segment
from forerun.backends.packed import PackedCopies
from forerun.backends.packer import Packer
from forerun.backends.thread_tuner import ThreadTuner, ladder
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import Floats
from forerun.errors import ArgumentError
from forerun.system import default_threads

# Memory binds a pass of few rows, such as a draft, and arithmetic a long one, which takes every thread.
_FEW_ROWS, _MANY_ROWS = 8, 64


def instruction_set() -> str:
    """The fastest that this CPU runs, unless FORERUN_ISA names another."""
    supported = _native.instruction_sets()
    name = os.environ.get("FORERUN_ISA") or supported[0]
    if name not in supported:
        raise ArgumentError(f"FORERUN_ISA is {name!r}, but this CPU runs only: {', '.join(supported)}.")
    return name


class CpuProgram:
    was_cold = False

    def __init__(
        self,
        program: _native.Program,
        widths: Mapping[str, int],
        kv_type: str,
        kv_layers: Sequence[tuple[int, int]],
        file_table: FileTable | None,
        pool: _native.ThreadPool,
        thread_counts: list[int],
    ) -> None:
        self.native = program
        self.kv_type = kv_type
        self.kv_layers = kv_layers
        self._widths = widths
        self._file_table = file_table
        self.pool: _native.ThreadPool | None = pool
        self._all_threads = thread_counts[0]
        self._tuners = (ThreadTuner(thread_counts), ThreadTuner(thread_counts))  # for few rows, and for more

    def read_rows(self, layer: int, pages: Sequence[int], slots: NDArray[np.int32]) -> Floats:
        rows = np.empty((*slots.shape, self.kv_layers[layer][1]), np.float32)
        self.native.read_rows(layer, pages, slots, rows)
        return rows

    def write_rows(self, layer: int, pages: Sequence[int], slots: NDArray[np.int32], rows: Floats) -> None:
        self.native.write_rows(layer, pages, slots, rows)

    def attention_mass(self, layer: int, pages: Sequence[int], cached: int, queries: Floats) -> Floats:
        mass = np.empty((self.kv_layers[layer][0], cached), np.float32)
        self.native.attention_mass(layer, pages, cached, queries, mass)
        return mass

    def take_profile(self) -> Mapping[str, float]:
        """The seconds of each kind of operation since the last call. The first call starts the clocks."""
        return self.native.take_profile()

    def copy_page(self, group: int, source: int, destination: int) -> None:
        self.native.copy_page(group, source, destination)

    def copy_state(self, source: int, destination: int) -> None:
        self.native.copy_state(source, destination)

    def dump_page(self, group: int, page: int) -> bytes:
        return self.native.dump_page(group, page)

    def fill_page(self, group: int, page: int, dumped: bytes) -> None:
        self.native.fill_page(group, page, dumped)

    def dump_state(self, slot: int) -> bytes:
        return self.native.dump_state(slot)

    def fill_state(self, slot: int, dumped: bytes) -> None:
        self.native.fill_state(slot, dumped)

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
                NO_FLOATS if queries is None else queries,
            )
            for tokens, position, tables, wanted, state, shortlist, _, renumbered, queries in segments
        ]
        features = [segment.features for segment in segments if segment.features is not None]
        if self._file_table:
            features.append(self._file_table.rows(segments))
        arguments = (described, np.concatenate(features) if features else NO_FLOATS, list(outputs.values()))
        rows = sum(len(segment.tokens) for segment in segments)
        if rows > _MANY_ROWS:
            self.native.run(*arguments, self._all_threads)
        else:
            tuner, key = self._tuners[rows > _FEW_ROWS], (rows, *map(len, outputs.values()))
            started = time.perf_counter()
            self.native.run(*arguments, tuner.threads(key))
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
        return self._record(network, _native.Program(self._isa, self._pool), kv_type, (), pages, states)

    def load_guest(self, network: Network, host: Program) -> CpuProgram:
        assert isinstance(host, CpuProgram)
        return self._record(network, host.native.guest(), host.kv_type, host.kv_layers, (), 0)

    def _record(
        self,
        network: Network,
        program: _native.Program,
        kv_type: str,
        kv_layers: Sequence[tuple[int, int]],
        pages: Sequence[int],
        states: int,
    ) -> CpuProgram:
        ops = NativeOps(program, self.packer.matrix, network.outputs, kv_type, kv_layers)
        values = network.forward(ops)
        for name in network.outputs:
            program.add_output(values[name])
        program.finish(pages, states)
        self.packer.finish(self.packed_copies)
        widths = {name: values[name].width for name in network.outputs}
        counts = ladder(self._threads, default_threads())
        return CpuProgram(program, widths, kv_type, ops.kv_layers, ops.file_table, self._pool, counts)
