"""Writes a GGUF file tensor by tensor, and only ever leaves a whole one."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from gguf import GGUFValueType

from forerun.checkpoint.types import Bytes, WeightType, tensor_bytes
from forerun.errors import ForerunError
from forerun.files import replacing

_SCALAR_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
}


@dataclass(frozen=True)
class TensorToWrite:
    name: str
    shape: tuple[int, ...]
    type: WeightType
    read: Callable[[], Bytes]


def _write(
    writer: gguf.GGUFWriter,
    metadata: Mapping[str, Any],
    tensors: Sequence[TensorToWrite],
    on_progress: Callable[[int, int], None],
) -> None:
    for key, value in metadata.items():
        if isinstance(value, np.ndarray | list | bytes):
            writer.add_array(key, value.tolist() if isinstance(value, np.ndarray) else value)
        else:
            writer.add_key_value(key, value, _SCALAR_TYPES[type(value)])
    sizes = [tensor_bytes(tensor.type, tensor.shape) for tensor in tensors]
    for tensor, size in zip(tensors, sizes, strict=True):
        stored_type = cast(gguf.GGMLQuantizationType, tensor.type)  # it may be newer than that enum
        # Given any dtype but uint8, the writer takes the shape as a count of weights.
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    done, total = 0, sum(sizes)
    for tensor, size in zip(tensors, sizes, strict=True):
        writer.write_tensor_data(tensor.read())
        done += size
        on_progress(done, total)


def write_gguf(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Sequence[TensorToWrite],
    on_progress: Callable[[int, int], None],
) -> None:
    try:
        with replacing(path) as partial, contextlib.closing(gguf.GGUFWriter(partial, architecture)) as writer:
            _write(writer, metadata, tensors, on_progress)
    except OSError as error:
        raise ForerunError(f"Cannot write {path}: {error.strerror or 'the disk is full'}.") from None
