"""A loaded network and its caches."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from forerun.backends.ops import UNDO_TOKENS, Backend, Program, Recurrence, Segment, Shortlist
from forerun.backends.recorder import Recording
from forerun.cache.manager import CacheManager, SequenceCache
from forerun.cache.pages import Pool
from forerun.cache.prompts import CacheSetup, PromptCache
from forerun.checkpoint.types import Floats

_NO_RECURRENCE = Recurrence()


class Chunk(NamedTuple):
    """New tokens for one sequence, whose cache can reach far enough to hold them. They end by its barrier."""

    cache: SequenceCache
    tokens: Sequence[int]
    wanted: Mapping[str, int]  # for an output, how many of the last tokens need it
    undo: int = 0  # how many of the sequence's last tokens, these included, may be taken back
    features: Floats | None = None
    shortlist: Shortlist = b""


class PoolPlan(NamedTuple):
    """For one cache group."""

    pages: int
    page_bytes: int
    window: int  # 0 if it is to keep every token


def _run(program: Program, segments: Sequence[Segment]) -> list[dict[str, Floats]]:
    outputs = program.run(segments)
    starts, results = dict.fromkeys(outputs, 0), []
    for segment in segments:
        results.append({name: outputs[name][starts[name] :][:rows] for name, rows in segment.wanted.items()})
        for name, rows in segment.wanted.items():
            starts[name] += rows
    return results


class Runner:
    def __init__(
        self,
        network: Recording,
        backend: Backend,
        kv_type: str,
        groups: Sequence[PoolPlan],
        states: int,
        setup: CacheSetup,
    ) -> None:
        self.program = backend.load(network, kv_type, [group.pages for group in groups], states)
        pools = [
            Pool(group.pages, group.page_bytes, partial(self.program.copy_page, index), group.window)
            for index, group in enumerate(groups)
        ]
        self.caches = CacheManager(
            pools, Pool(states, network.state_bytes, self.program.copy_state) if states else None
        )
        self.max_undo = UNDO_TOKENS if states else sys.maxsize
        self.prompts = PromptCache(self.caches, self.program, setup)

    def new_cache(self) -> SequenceCache:
        return self.caches.new_cache()

    def forward(self, chunks: Sequence[Chunk]) -> list[dict[str, Floats]]:
        """One pass; gives the rows that each chunk wants. The new slots count only once the caller keeps them."""
        if not chunks:
            return []
        results = _run(self.program, [self._segment(chunk) for chunk in chunks])
        for chunk in chunks:
            chunk.cache.commit(chunk.cache.length + len(chunk.tokens), chunk.undo)
        return results

    def _segment(self, chunk: Chunk) -> Segment:
        cache, count = chunk.cache, len(chunk.tokens)
        end = cache.length + count
        fits = cache.reserve(end)
        assert fits
        queries = cache.query_rows(count)
        return Segment(
            chunk.tokens,
            cache.length,
            [table.slots(cache.length) for table in cache.tables],
            # The last layer has queries only for the rows that some output wants.
            chunk.wanted if queries is None else {**chunk.wanted, "hidden": count},
            cache.state.recurrence(end, chunk.undo) if cache.state else _NO_RECURRENCE,
            chunk.shortlist,
            chunk.features,
            cache.renumbered,
            queries,
        )


class GuestRunner:
    """A network with no caches of its own. Its chunks come after what the host's caches hold, and add nothing."""

    def __init__(self, network: Recording, backend: Backend, host: Runner) -> None:
        self._program = backend.load_guest(network, host.program)
        self.outputs = network.outputs
        self.has_features = any(each.operation == "input" for each in network.instructions)

    def forward(self, chunks: Sequence[Chunk]) -> list[dict[str, Floats]]:
        return _run(self._program, [self._segment(chunk) for chunk in chunks]) if chunks else []

    def _segment(self, chunk: Chunk) -> Segment:
        cache = chunk.cache
        fits = cache.reserve(cache.length + len(chunk.tokens))
        assert fits
        return Segment(
            chunk.tokens,
            cache.length,
            [table.slots(cache.length) for table in cache.tables],
            chunk.wanted,
            shortlist=chunk.shortlist,
            features=chunk.features,
            renumbered=cache.renumbered,
        )
