"""Reads matrices from their files into the kernels' layout, on threads that need not be waited for."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from forerun._native import Arena, Matrix
from forerun.backends.packed import PackedCopies
from forerun.checkpoint.grids import grid_of
from forerun.checkpoint.tensor import Tensor
from forerun.system import numa_nodes

_MOST_THREADS = 8  # more would only hold more slabs


class Packer:
    """Holds one matrix for each tensor. Reading, converting and packing all release the GIL."""

    def __init__(self, isa: str, threads: int) -> None:
        self._isa = isa
        self._threads = min(threads, _MOST_THREADS)
        self._arena = Arena(numa_nodes())
        self._packed: dict[Tensor, Matrix] = {}
        self._started: dict[Tensor, Matrix] = {}
        self._waiting: dict[Tensor, Matrix] = {}  # these have no memory yet
        self._executor: ThreadPoolExecutor | None = None
        self._slabs: list[Future[None]] = []

    def matrix(self, tensor: Tensor) -> Matrix:
        """It can be put in a program at once, and read after finish()."""
        for matrices in (self._packed, self._started, self._waiting):
            if tensor in matrices:
                return matrices[tensor]
        channels, columns = tensor.shape
        self._waiting[tensor] = Matrix(self._isa, tensor.type, channels, columns, grid_of(tensor.type))
        return self._waiting[tensor]

    def start(self, tensors: Iterable[Tensor] = ()) -> None:
        """Packs these, and all that have been asked for, in the background."""
        for tensor in tensors:
            self.matrix(tensor)
        waiting = self._take_waiting()
        for matrix in waiting.values():
            matrix.allocate(self._arena)
        for tensor in waiting:
            for rows in tensor.slabs(decoded=False):
                self._slabs.append(self._pool().submit(_pack, waiting[tensor], tensor, rows))

    def finish(self, copies: PackedCopies | None = None) -> None:
        """Waits for every matrix. With `copies`, those that were not started are mapped from there."""
        try:
            if copies and self._waiting:
                self._map(copies)
            self.start()
            for slab in self._slabs:
                slab.result()
            self._packed |= self._started
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Drops all that is not finished. It waits for one slab at most."""
        if self._executor:
            self._executor.shutdown(cancel_futures=True)
        self._executor = None
        self._slabs.clear()
        self._waiting.clear()
        self._started.clear()
        if not self._packed:
            self._arena = Arena(numa_nodes())  # it would keep its last region

    def _map(self, copies: PackedCopies) -> None:
        matrices = self._take_waiting()

        def fill(tensor: Tensor) -> None:
            for rows in tensor.slabs(decoded=False):
                _pack(matrices[tensor], tensor, rows)

        copies.place(matrices, self._isa, fill, self._pool())

    def _take_waiting(self) -> dict[Tensor, Matrix]:
        waiting = self._waiting
        self._waiting = {}
        self._started |= waiting
        return waiting

    def _pool(self) -> ThreadPoolExecutor:
        self._executor = self._executor or ThreadPoolExecutor(self._threads)
        return self._executor


def _pack(matrix: Matrix, tensor: Tensor, rows: range) -> None:
    matrix.pack(rows.start, tensor.read(rows))
