"""Steps whose shapes recur become CUDA graphs: launching a short step's kernels takes far longer than they run."""

import functools
import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from forerun.backends.ops import Segment
from forerun.backends.pytorch.layout import StepLayout
from forerun.backends.pytorch.uploads import Source, Uploads

Result = TypeVar("Result")

# Graphs keep their working memory and their logits, and larger steps gain little.
_MOST_ROWS, _MOST_KEYS = 128, 1 << 16
_MOST_GRAPHS, _MOST_ROWS_IN_ALL = 128, 2048
_MOST_OUTLINES = 1024
_STEPS_AFTER_A_FAILURE = 256  # without a capture
_ONE_CAPTURE = threading.Lock()  # PyTorch allows no more in a process

_log = logging.getLogger("forerun")


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def is_short(segments: Sequence[Segment]) -> bool:
    keys = sum(max((cached for cached, _ in segment.tables), default=0) for segment in segments)
    return keys <= _MOST_KEYS and sum(len(segment.tokens) for segment in segments) <= _MOST_ROWS


def empty_cache(device: torch.device) -> None:
    with _ONE_CAPTURE:  # which it would break
        getattr(torch, device.type).empty_cache()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


class GraphPool:
    """Its graphs share their memory, so a result holds only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        empty_cache(device)  # or dropped pools keep their memory, and a capture cannot take it back
        self._device, self._handle = device, torch.cuda.graph_pool_handle()

    def capture(self, compute: Callable[[], Result]) -> Callable[[], Result]:
        """Runs no kernel."""
        graph, device = torch.cuda.CUDAGraph(), self._device
        with _ONE_CAPTURE, torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
            graph.capture_begin(self._handle, capture_error_mode="relaxed")  # other models' threads go on
            try:
                result = compute()
            finally:
                graph.capture_end()

        def replay() -> Result:
            with torch.cuda.device(device):
                graph.replay()
            return result

        return replay


class _Graph(NamedTuple, Generic[Result]):
    inputs: list[torch.Tensor]
    replay: Callable[[], Result]


class Replays(Generic[Result]):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sources: dict[Hashable, list[Source]] = {}  # what steps of each outline upload
        self._graphs: dict[Hashable, _Graph[Result]] = {}
        self._pool: GraphPool | None = None
        self._rows = 0  # of all graphs
        self._cache_moves = 0
        self._rest = 0
        self.replayed = False  # the last step

    def run(self, segments: Sequence[Segment], cache_moves: int, forward: Callable[[Uploads], Result]) -> Result:
        """A step is captured when its outline comes a second time. Graphs hold the caches' addresses."""
        if cache_moves != self._cache_moves:
            self._cache_moves = cache_moves
            self.drop()
        self.replayed = False
        layout = StepLayout(segments, rounds_up=True)
        uploads = Uploads(layout, self._device)
        if (sources := self._sources.get(layout.outline)) is None:
            result = forward(uploads)
            if len(self._sources) == _MOST_OUTLINES:
                self._sources.clear()
            self._sources[layout.outline] = list(uploads.tensors)
            return result

        arrays = [array for method, arguments in sources for array in method(layout, *arguments)]
        key = layout.outline, *(array.shape for array in arrays)
        if graph := self._graphs.get(key):
            for tensor, array in zip(graph.inputs, arrays, strict=True):
                tensor.copy_(torch.from_numpy(array))
            self.replayed = True
            return graph.replay()

        result = forward(uploads)  # which also does what a capture cannot: uploads, and the libraries' set-up
        if self._rest:
            self._rest -= 1
        else:
            self._capture(key, [tensor for source in sources for tensor in uploads.tensors[source]], uploads, forward)
        return result

    def drop(self) -> None:
        """All graphs, since only a whole pool gives its memory back."""
        self._graphs.clear()
        self._pool, self._rows = None, 0

    def _capture(
        self, key: Hashable, inputs: list[torch.Tensor], uploads: Uploads, forward: Callable[[Uploads], Result]
    ) -> None:
        if len(self._graphs) >= _MOST_GRAPHS or self._rows >= _MOST_ROWS_IN_ALL:
            self.drop()
        try:
            self._pool = self._pool or GraphPool(self._device)
            self._graphs[key] = _Graph(inputs, self._pool.capture(lambda: forward(uploads)))
            self._rows += sum(uploads.layout.counts)
        except RuntimeError as error:  # out of memory, or another thread synchronised the device
            _log.info("A CUDA graph could not be captured, so the next steps are slower: %s", str(error))
            self.drop()
            self._rest = _STEPS_AFTER_A_FAILURE
