"""A Gemma 4 assistant drafts. It attends to the target's cache, so it has nothing to read and nothing to keep."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from forerun.checkpoint.types import Floats
from forerun.models.gemma4_assistant import Assistant, Clusters
from forerun.runner.runner import Chunk, GuestRunner
from forerun.speculation.model_drafter import ModelDrafter, Round
from forerun.speculation.protocol import Verification
from forerun.speculation.shortlist import Vocabulary, shortlist_of


class _State(NamedTuple):
    """What goes with the last token of a text."""

    length: int  # of that text
    row: Floats


class DraftAssistant(ModelDrafter):
    trims = True
    reads_last = ("hidden",)

    def __init__(self, head: Assistant, runners: Sequence[GuestRunner], vocabulary: Vocabulary, size: float) -> None:
        super().__init__(vocabulary, size)
        self._clusters, self._runners = head.clusters, runners
        self._states: dict[Hashable, _State] = {}

    def observe(self, verification: Verification) -> None:
        if len(rows := verification.kept_rows("hidden")):
            self._states[verification.key] = _State(verification.start + verification.kept + 1, rows[-1:].copy())
        if not self._clusters:
            super().observe(verification)

    def release(self, key: Hashable) -> None:
        super().release(key)
        self._states.pop(key, None)

    def next_logits(self, rounds: Sequence[Round]) -> list[Floats | None]:
        chunks = {}
        for each in rounds:
            state, cache = self._states.get(each.request.key), each.request.cache
            if state and cache and state.length == len(each.text):
                wanted = dict.fromkeys(("hidden", "final", "clusters") if self._clusters else ("hidden", "logits"), 1)
                shortlist = b"" if self._clusters else self.shortlist(each)
                chunks[each] = Chunk(cache, each.text[-1:], wanted, 0, state.row, shortlist)
        results = self._runners[0].forward(list(chunks.values()))
        for each, rows in zip(chunks, results, strict=True):
            self._states[each.request.key] = _State(len(each.text) + 1, rows["hidden"])
        if self._clusters:
            scored = self._score_clusters(self._clusters, list(chunks.values()), results)
        else:
            scored = [self._by_target_id(rows["logits"][0]) for rows in results]
        logits = dict(zip(chunks, scored, strict=True))
        return [logits.get(each) for each in rounds]

    def _score_clusters(
        self, clusters: Clusters, chunks: Sequence[Chunk], results: Sequence[dict[str, Floats]]
    ) -> list[Floats]:
        """A second pass, over the rows of the output matrix that the best clusters hold."""
        chosen, second = [], []
        for chunk, rows in zip(chunks, results, strict=True):
            best = np.argpartition(rows["clusters"][0], -clusters.kept)[-clusters.kept :]
            chosen.append((best[:, None] * clusters.size + np.arange(clusters.size)).ravel())
            shortlist = shortlist_of(chosen[-1], len(clusters.tokens))
            second.append(Chunk(chunk.cache, chunk.tokens, {"logits": 1}, 0, rows["final"], shortlist))
        return [
            self._spread(rows["logits"][0, places], clusters.tokens[places])
            for places, rows in zip(chosen, self._runners[1].forward(second), strict=True)
        ]
