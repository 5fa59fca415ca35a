"""A loaded model and its KV pages."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.backends.cpu import CpuBackend
from forerun.backends.ops import Backend, Segment
from forerun.cache.pages import PagePool, PageTable
from forerun.checkpoint.tensor import Floats
from forerun.errors import ArgumentError, NotEnoughMemoryError
from forerun.runner.blueprint import Blueprint
from forerun.system import default_threads, format_bytes


def open_backend(device: str, threads: int | None) -> Backend:
    if device == "cpu":
        return CpuBackend(threads or default_threads())
    try:
        from forerun.backends.eager import EagerBackend
    except ImportError:
        raise ArgumentError(f"The device {device} needs PyTorch: pip install torch.") from None
    return EagerBackend()


class Feed(NamedTuple):
    """New tokens for one sequence, whose cache can reach far enough to hold them."""

    cache: PageTable
    tokens: Sequence[int]
    logit_rows: int  # how many of the last tokens need logits


class Model:
    def __init__(self, blueprint: Blueprint, backend: Backend, kv_type: str, pages: int) -> None:
        self.config = blueprint.network.config
        self.pool = PagePool(pages)
        try:
            self._program = backend.load(blueprint.network, kv_type, pages)
        except MemoryError:
            raise NotEnoughMemoryError(
                f"The system refused memory for {blueprint.checkpoint.name}, whose weights take "
                f"{format_bytes(blueprint.weight_bytes)}. Set ctx_size (-c) lower, or use fewer bits (--quant q4_0)."
            ) from None

    def forward(self, feeds: Sequence[Feed]) -> list[Floats]:
        """One pass; gives each feed's logits. The new slots count only once the caller keeps them."""
        segments = []
        for cache, tokens, rows in feeds:
            cache.reserve(cache.length + len(tokens))
            segments.append(Segment(tokens, cache.length, cache.length, cache.pages, {"logits": rows}))
        logits, start, parts = self._program.run(segments)["logits"], 0, []
        for feed in feeds:
            parts.append(logits[start : start + feed.logit_rows])
            start += feed.logit_rows
        return parts
