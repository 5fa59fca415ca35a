"""Programs that call a network's operations one by one, and copy to the host once for each step."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forerun._native import ThreadPool
from forerun.backends.ops import Network, Program, Segment
from forerun.backends.pytorch.kv_cache import PagedKvLayer
from forerun.backends.pytorch.layout import StepLayout, slots_of
from forerun.backends.pytorch.replay import Replays, empty_cache, has_graphs, is_short
from forerun.backends.pytorch.rowwise import DeviceRows
from forerun.backends.pytorch.slabs import Slabs
from forerun.backends.pytorch.step import Memory, Step
from forerun.backends.pytorch.uploads import Uploads
from forerun.backends.pytorch.weights import DeviceWeights
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import Floats
from forerun.errors import NotEnoughMemoryError

_WORKING_SHARE = 0.15  # of an accelerator's free memory: attention gathers its keys, and the allocator holds spares
_FIRST_PAGES = 32  # are allocated at once where there are graphs, which a cache drops when it grows


def to_host(tensors: Sequence[torch.Tensor]) -> list[Floats]:
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu().numpy()
    parts = np.split(flat, list(accumulate(tensor.numel() for tensor in tensors))[:-1])
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


@contextlib.contextmanager
def within_memory(device: torch.device, advice: str = "Lower ctx_size (-c) or batch_size (-b)") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # MPS and the CPU say so only in words.
        if isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            raise NotEnoughMemoryError(f"{device} ran out of memory. {advice}.") from None
        raise


class _Computed(NamedTuple):
    outputs: Mapping[str, DeviceRows]
    queries: Mapping[PagedKvLayer, DeviceRows]


class TorchProgram:
    pool: ThreadPool | None = None
    was_cold = False

    def __init__(self, network: Network, weights: DeviceWeights, memory: Memory) -> None:
        self._network, self._weights, self._memory, self.device = network, weights, memory, weights.device
        self._replays = Replays[_Computed](self.device) if has_graphs(self.device) else None
        guarded = within_memory(self.device)
        self.copy_state = guarded(memory.states.copy)
        self.dump_state = guarded(memory.states.dump)
        self.fill_state = guarded(memory.states.fill)
        # Brings the weights over, and declares the caches.
        self.run([Segment([0, 0], 0, [(0, [0])] * len(memory.pages), dict.fromkeys(network.outputs, 1))])

    def guest(self, network: Network) -> "TorchProgram":
        return TorchProgram(network, self._weights, replace(self._memory, file_table=None))

    def copy_page(self, group: int, source: int, destination: int) -> None:
        with within_memory(self.device):
            self._memory.pages[group].copy(source, destination)

    def dump_page(self, group: int, page: int) -> bytes:
        with within_memory(self.device):
            return self._memory.pages[group].dump(page)

    def fill_page(self, group: int, page: int, dumped: bytes) -> None:
        with within_memory(self.device):
            self._memory.pages[group].fill(page, dumped)

    def run(self, segments: Sequence[Segment]) -> Mapping[str, Floats]:
        try:
            return self._run(segments)
        except NotEnoughMemoryError:
            if self._replays:
                self._replays.drop()  # so that the next request has their memory
            raise

    def _run(self, segments: Sequence[Segment]) -> Mapping[str, Floats]:
        with within_memory(self.device):
            for group, slabs in enumerate(self._memory.pages):
                slabs.reach(max(max(segment.tables[group][1]) for segment in segments))
            self._memory.states.reach(max(segment.state.slot for segment in segments))
            if self._replays and is_short(segments):
                outputs, noted = self._replays.run(segments, self._memory.moves, self._forward)
                self.was_cold = not self._replays.replayed
            else:
                outputs, noted = self._forward(Uploads(StepLayout(segments), self.device))
                self.was_cold = False
            arrays = to_host([rows.data for rows in (*outputs.values(), *noted.values())])
        for (layer, rows), queries in zip(noted.items(), arrays[len(outputs) :], strict=True):
            for segment, own in zip(segments, np.split(queries, np.cumsum(rows.counts)[:-1]), strict=True):
                if segment.queries is not None:
                    segment.queries[:, layer.queries] = own
        return dict(zip(outputs, arrays, strict=False))

    def read_rows(self, layer: int, pages: Sequence[int], slots: NDArray[np.int32]) -> Floats:
        return to_host([self._memory.kv_layers[layer].read(torch.float32, *self._by_head(pages, slots))])[0]

    def write_rows(self, layer: int, pages: Sequence[int], slots: NDArray[np.int32], rows: Floats) -> None:
        self._memory.kv_layers[layer].write(torch.tensor(rows, device=self.device), *self._by_head(pages, slots))

    def attention_mass(self, layer: int, pages: Sequence[int], cached: int, queries: Floats) -> Floats:
        own, slots = self._memory.kv_layers[layer], torch.tensor(slots_of(pages, np.arange(cached)), device=self.device)
        keys = own.read(torch.float32, slots)[..., : own.key_dim]
        grouped = torch.tensor(queries[:, own.queries], device=self.device).unflatten(
            1, (own.kv_heads, -1, own.key_dim)
        )
        hidden = keys.new_ones(len(queries), cached, dtype=torch.bool).triu(cached - len(queries) + 1)
        scores = (own.scale * torch.einsum("qhgd,khd->hgqk", grouped, keys)).masked_fill(hidden, -torch.inf)
        return to_host([scores.softmax(3).sum(2).mean(1)])[0]

    def _forward(self, uploads: Uploads) -> _Computed:
        step = Step(uploads, self._weights, self._memory)
        return _Computed(self._network.forward(step), step.queries)

    def _by_head(self, pages: Sequence[int], slots: NDArray[np.int32]) -> list[torch.Tensor]:
        return [
            torch.tensor(each, device=self.device) for each in (slots_of(pages, slots), np.arange(len(slots))[:, None])
        ]


def free_memory(device: torch.device) -> int | None:
    """None if it uses the system's."""
    if device.type == "mps":
        free = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    elif device.type in ("cuda", "xpu", "npu"):
        empty_cache(device)
        free = getattr(torch, device.type).mem_get_info(device)[0]
    else:
        return None
    return int(free * (1 - _WORKING_SHARE))


class TorchBackend:
    def __init__(self, device: torch.device, threads: int | None = None) -> None:
        if threads:
            torch.set_num_threads(threads)
        self._weights = weights = DeviceWeights(device)
        self.description = f"PyTorch on {device} in {str(weights.half).removeprefix('torch.')}"
        self.arithmetic = f"{self.description} {torch.__version__} {torch.backends.cpu.get_cpu_capability()}"

    def sibling(self) -> "TorchBackend":
        return TorchBackend(self._weights.device)

    def held_bytes(self, tensor: Tensor) -> int:
        return self._weights.held_bytes(tensor)

    def free_memory(self) -> int | None:
        return free_memory(self._weights.device)

    def load(self, network: Network, kv_type: str, pages: Sequence[int], states: int = 0) -> TorchProgram:
        device = self._weights.device
        memory = Memory(kv_type, [Slabs(device, count) for count in pages], Slabs(device, states))
        if has_graphs(device):
            for slabs in memory.pages:
                slabs.reach(_FIRST_PAGES - 1)
        return TorchProgram(network, self._weights, memory)

    def load_guest(self, network: Network, host: Program) -> TorchProgram:
        assert isinstance(host, TorchProgram)
        return host.guest(network)
