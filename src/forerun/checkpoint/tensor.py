"""A tensor that is still in its file, and the views and conversions made while it is read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.types import Bytes, Floats, TensorType, WeightType, decode, encode, tensor_bytes
from forerun.errors import ModelError

# Tensors are read in slabs, never mapped: loading then holds nothing twice, and a file that is cut
# short meanwhile gives an error rather than a bus fault.
_SLAB_WEIGHTS = 1 << 19
_COPIED_SLAB_BYTES = 1 << 21  # where nothing becomes floats, fewer and larger slabs spare the GIL
_SHUFFLED_SLABS = 8
_ID_TYPES: dict[int, type[np.signedinteger]] = {WeightType.I64: np.int64, WeightType.I32: np.int32}


class Source(ABC):
    """A flat run of weights. Readers ask for whole rows of the matrix that it came from."""

    type: TensorType
    only_copies = False  # whether read() makes no floats on the way
    grain = 0  # how many weights it computes, however few of them are read

    @abstractmethod
    def read(self, start: int, stop: int) -> Bytes: ...

    def floats(self, start: int, stop: int) -> Floats:
        return decode(self.read(start, stop), self.type)


@dataclass(frozen=True)
class Tensor:
    name: str = field(compare=False)  # two names for the same weights share their memory
    shape: tuple[int, ...]  # in NumPy's order: a matrix is [channels, columns]
    path: Path
    source: Source
    type: TensorType  # what read() gives
    first: int = 0  # weight in the source

    @classmethod
    def in_file(cls, name: str, shape: tuple[int, ...], path: Path, offset: int, stored_type: TensorType) -> Self:
        # It may be read after the process has changed its directory.
        return cls(name, shape, path, _InFile(path.absolute(), offset, stored_type), stored_type)

    @classmethod
    def ones(cls, width: int) -> Self:
        return cls("ones", (width,), Path(), InMemory(np.ones(width, np.float32)), WeightType.F32)

    @property
    def stored_type(self) -> TensorType:
        return self.source.type

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self.type, self.shape)

    @property
    def _row_weights(self) -> int:
        return math.prod(self.shape[1:])

    def slabs(self, *, decoded: bool = True) -> Iterator[range]:
        """Runs of rows for read() or, if `decoded`, for floats() too. Each holds whole panels of a packed matrix."""
        rows = self.shape[0]
        if decoded or self.type != self.stored_type or not self.source.only_copies:
            fitting = max(_SLAB_WEIGHTS, self.source.grain) // self._row_weights
        else:
            fitting = _COPIED_SLAB_BYTES * rows // self.nbytes
        step = max(1, fitting // 64) * 64
        return (range(start, min(start + step, rows)) for start in range(0, rows, step))

    def _span(self, rows: range) -> tuple[int, int]:
        return self.first + rows.start * self._row_weights, self.first + rows.stop * self._row_weights

    def read(self, rows: range) -> Bytes:
        """[len(rows), bytes in a row]. A vector's rows are its elements."""
        try:
            if self.type == self.stored_type:
                return self.source.read(*self._span(rows)).reshape(len(rows), -1)
            return encode(self.source.floats(*self._span(rows)), self.type).reshape(len(rows), -1)
        except (ValueError, FloatingPointError) as error:
            raise ModelError(f"{self.name} in {self.path} cannot become {self.type.name}: {error}.") from None

    def floats(self, rows: range | None = None) -> Floats:
        """As rounded to its type."""
        rows = range(self.shape[0]) if rows is None else rows
        try:
            converted = self.type != self.stored_type
            values = decode(self.read(rows), self.type) if converted else self.source.floats(*self._span(rows))
        except NotImplementedError:
            raise ModelError(f"{self.path} stores {self.name} as {self.stored_type.name}, not as floats.") from None
        return values.reshape(len(rows), *self.shape[1:])

    def ids(self) -> NDArray[np.int64]:
        """Of a vector of whole numbers."""
        if self.type not in _ID_TYPES or len(self.shape) != 1 or not self.shape[0]:
            raise ModelError(f"{self.path} is damaged: {self.name} is {self.type.name} {list(self.shape)}, not ids.")
        return self.read(range(self.shape[0])).view(_ID_TYPES[self.type]).ravel().astype(np.int64)

    def as_stored(self) -> Self:
        return replace(self, type=self.stored_type)

    def renamed(self, name: str) -> Self:
        return replace(self, name=name)

    def reshaped(self, *shape: int) -> Self:
        assert math.prod(shape) == math.prod(self.shape)
        return replace(self, shape=shape)

    def rows(self, start: int, count: int) -> Self:
        return replace(self, shape=(count, *self.shape[1:]), first=self.first + start * self._row_weights)

    def unstacked(self) -> list[Self]:
        return [self.rows(index, 1).reshaped(*self.shape[1:]) for index in range(self.shape[0])]

    def reordered(self, order: NDArray[np.integer[Any]]) -> Self:
        """The rows with these indices, without loss whatever the type."""
        source = _Reordered(self.as_stored(), order)
        return replace(self, shape=(len(order), *self.shape[1:]), source=source, first=0)

    def shuffled(self, order: NDArray[np.integer[Any]]) -> Self:
        """As reordered(), for an order in which each slab needs all of the tensor. So it has only a few."""
        shuffled = self.reordered(order)
        shuffled.source.only_copies = False
        shuffled.source.grain = math.prod(shuffled.shape) // _SHUFFLED_SLABS
        return shuffled

    def mapped(
        self, function: Callable[[Floats], Floats], row_shape: tuple[int, ...], stored_as: TensorType = WeightType.F32
    ) -> Self:
        """`function` is given any run of rows, and turns each into one of `row_shape`."""
        source = _Mapped(self.as_stored(), function, stored_as, math.prod(row_shape))
        return replace(self, shape=(self.shape[0], *row_shape), source=source, type=stored_as, first=0)


@dataclass(eq=False)
class _InFile(Source):
    path: Path
    offset: int
    type: TensorType
    only_copies = True

    def read(self, start: int, stop: int) -> Bytes:
        data = np.empty(tensor_bytes(self.type, (stop - start,)), np.uint8)
        try:
            with self.path.open("rb", buffering=0) as file:  # each system call gives up the GIL, so make few
                file.seek(self.offset + tensor_bytes(self.type, (start,)))
                unread = data.data
                while unread:
                    if not (count := file.readinto(unread)):
                        raise ModelError(f"{self.path} was cut off while it was being read. Download it again.")
                    unread = unread[count:]
        except OSError as error:
            raise ModelError(f"Cannot read {self.path}: {error.strerror}.") from None
        return data


@dataclass(eq=False)
class InMemory(Source):
    values: Floats | None = None
    type: TensorType = WeightType.F32

    def read(self, start: int, stop: int) -> Bytes:
        assert self.values is not None
        return encode(self.values.ravel()[start:stop], self.type)


class _Reordered(Source):
    def __init__(self, tensor: Tensor, order: NDArray[np.integer[Any]]) -> None:
        self._tensor, self._order, self.type = tensor, order, tensor.type
        self.only_copies = tensor.source.only_copies

    def _pick(self, start: int, stop: int, read: Callable[[range], NDArray[Any]]) -> NDArray[Any]:
        width = math.prod(self._tensor.shape[1:])
        rows = self._order[start // width : stop // width]
        sources, places = np.unique(rows, return_inverse=True)
        slabs = (sources - sources[0]) * width // max(4 * _SLAB_WEIGHTS, self._tensor.source.grain)
        runs = np.split(sources, np.flatnonzero(np.diff(slabs)) + 1)
        return np.concatenate([read(range(run[0], run[-1] + 1))[run - run[0]] for run in runs])[places].ravel()

    def read(self, start: int, stop: int) -> Bytes:
        return self._pick(start, stop, self._tensor.read)

    def floats(self, start: int, stop: int) -> Floats:
        return self._pick(start, stop, self._tensor.floats)


@dataclass(eq=False)
class _Mapped(Source):
    tensor: Tensor
    function: Callable[[Floats], Floats]
    type: TensorType
    grain: int  # the weights of one new row

    def read(self, start: int, stop: int) -> Bytes:
        return encode(self.floats(start, stop), self.type)

    def floats(self, start: int, stop: int) -> Floats:
        rows = range(start // self.grain, -(-stop // self.grain))
        return self.function(self.tensor.floats(rows)).ravel()[start - rows.start * self.grain :][: stop - start]
