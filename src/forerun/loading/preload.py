"""Opens a model and starts to pack its weights, which takes longest, while all else is imported and loaded.

It imports no more than that needs: nothing of the tokenizer, the runner or the engine.
"""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from forerun.backends.cpu import CpuBackend
from forerun.backends.devices import open_backend
from forerun.backends.graph import Rows, in_order
from forerun.backends.ops import Backend
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.quantize import has_kernels, quantized
from forerun.checkpoint.source import parse_name
from forerun.checkpoint.tensor import Tensor
from forerun.errors import ForerunError
from forerun.models.families import build_network
from forerun.models.opening import open_checkpoint
from forerun.options.params import ModelParams
from forerun.system import available_memory, room_to_reserve

# Weights wait for the memory plan unless they surely fit: in this share of what is available beyond the margin.
_SURE_SHARE = 0.5
_MARGIN_BYTES = 256 << 20
# The packing threads need the GIL for a moment between slabs, and by default would wait 5 ms for it each time.
_SWITCH_SECONDS = 1e-4


def _matrices_of(node: Rows) -> Iterator[Tensor]:
    match node.arguments:
        case {"layer": layer}:
            yield layer.weight
        case {"table": table}:
            yield table
        case {"experts": experts}:
            yield from (tensor for expert in experts for tensor in expert)


def _certain_matrices(checkpoint: Checkpoint, quant: str | None) -> list[Tensor]:
    """Those that the backbone will ask for, but for any that it computes from others or that must change type."""
    checkpoint = quantized(checkpoint, quant)
    sources = {tensor.source for tensor in checkpoint.tensors.values()}
    nodes = in_order([build_network(checkpoint).forward().logits])
    tensors = dict.fromkeys(tensor for node in nodes for tensor in _matrices_of(node))
    return [tensor for tensor in tensors if tensor.source in sources and has_kernels(tensor)]


class Preload:
    """The start of one load(). Leaving its `with` block, as an error or Ctrl-C does, stops the packing."""

    def __init__(self, model: str | os.PathLike[str], params: ModelParams, backend: Backend | None = None) -> None:
        self.backend = backend or open_backend(params.device, params.threads)
        self._model = model
        self._quant = params.quant
        self._lora = params.lora
        self._checkpoint: Checkpoint | None = None
        self._available: int | None = None
        self._usual_switch_seconds: float | None = None

    def open(self) -> Checkpoint:
        """Downloads the model if it must."""
        if self._checkpoint is None:
            self._checkpoint = open_checkpoint(self._model, self._lora)
            self._start_packing(self._checkpoint)
        return self._checkpoint

    def open_if_local(self) -> None:
        """For a caller that has yet to check its options, which should not wait for a download."""
        with contextlib.suppress(ForerunError):  # load() reports it in its turn
            if isinstance(parse_name(self._model), Path):
                self.open()

    def free_memory(self) -> int:
        """Of the device, before any weights took their share."""
        if self._available is not None:
            return self._available
        on_device = self.backend.free_memory()
        return available_memory() if on_device is None else on_device

    def cancel(self) -> None:
        """Weights that a program has been loaded with stay."""
        if self._usual_switch_seconds is not None:
            sys.setswitchinterval(self._usual_switch_seconds)
            self._usual_switch_seconds = None
        if isinstance(self.backend, CpuBackend):
            self.backend.packer.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _start_packing(self, checkpoint: Checkpoint) -> None:
        # Under a ulimit, the plan counts what is mapped already.
        if not isinstance(self.backend, CpuBackend) or room_to_reserve() < math.inf:
            return
        try:
            matrices = _certain_matrices(checkpoint, self._quant)
            available = available_memory()
            if sum(tensor.nbytes for tensor in matrices) <= _SURE_SHARE * (available - _MARGIN_BYTES):
                self._available = available
                self._shorten_switch_interval()
                self.backend.packer.start(matrices)
        except (ForerunError, MemoryError):  # load() meets it again, and knows more to say
            self.cancel()

    def _shorten_switch_interval(self) -> None:
        if (usual := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:  # or another load has done it, and will undo it
            self._usual_switch_seconds = usual
            sys.setswitchinterval(_SWITCH_SECONDS)
