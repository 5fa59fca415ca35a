"""A block head drafts: one pass gives a row for each token of the draft.

The target's own pass caches the head's keys and values. So it has nothing to catch up on, and the prompt cache
and a KV budget treat its context as part of the target's.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from forerun.backends.ops import Shortlist
from forerun.checkpoint.types import Floats
from forerun.models.dflash import BlockHead, Markov, Selector
from forerun.runner.runner import Chunk, GuestRunner
from forerun.sampling.sampler import likeliest
from forerun.speculation.model_drafter import ModelDrafter, Round
from forerun.speculation.shortlist import Vocabulary, shortlist_of


class _Block(NamedTuple):
    chunk: Chunk
    logits: Floats
    states: Floats


class DraftDflash(ModelDrafter):
    """Each row stands alone (Chen et al., arXiv:2602.06036)."""

    trims = True

    def __init__(self, head: BlockHead, runners: Sequence[GuestRunner], vocabulary: Vocabulary, size: float) -> None:
        super().__init__(vocabulary, size, head.target_ids)
        self._head, self._runners = head, runners
        self.block_size = head.config.block_size - head.idle_rows
        self._blocks: dict[Round, _Block] = {}

    def has_block(self, each: Round) -> bool:
        return each in self._blocks

    def next_logits(self, rounds: Sequence[Round]) -> list[Floats | None]:
        self._propose([each for each in rounds if each not in self._blocks])
        blocks = {
            each: block for each in rounds if (block := self._blocks.get(each)) and each.depth < len(block.logits)
        }
        logits = dict(zip(blocks, self._logits(blocks), strict=True))
        return [logits.get(each) for each in rounds]

    def finish(self, rounds: Sequence[Round]) -> None:
        self._blocks.clear()

    def _propose(self, rounds: Sequence[Round]) -> None:
        chunks, idle = {}, self._head.idle_rows
        for each in rounds:
            if cache := each.request.cache:
                drafts = min(each.depth + each.block, each.request.limit, self.block_size)
                rows = min(cache.reach(cache.length + idle + drafts), cache.barrier) - cache.length
                if rows - idle > each.depth and cache.reserve(cache.length + rows):
                    tokens = [each.request.tokens[-1], *[self._head.config.mask_token_id] * (rows - 1)]
                    wanted = dict.fromkeys(("logits", "hidden"), rows - idle)
                    chunks[each] = Chunk(cache, tokens, wanted, shortlist=self.shortlist(each))
        for (each, chunk), result in zip(chunks.items(), self._runners[0].forward(list(chunks.values())), strict=True):
            self._blocks[each] = _Block(chunk, result["logits"], result["hidden"])

    def _logits(self, blocks: Mapping[Round, _Block]) -> list[Floats]:
        return [self._by_target_id(block.logits[each.depth]) for each, block in blocks.items()]

    def _transitions(self, blocks: Mapping[Round, _Block], shortlists: Sequence[Shortlist]) -> list[dict[str, Floats]]:
        """What the token before adds to each row."""
        runner, chunks = self._runners[1], []
        for (each, block), shortlist in zip(blocks.items(), shortlists, strict=True):
            state = block.states[each.depth][None] if runner.has_features else None
            chunks.append(
                Chunk(block.chunk.cache, each.text[-1:], dict.fromkeys(runner.outputs, 1), 0, state, shortlist)
            )
        return runner.forward(chunks)


class DraftDspark(DraftDflash):
    """The token before shifts all of a row's logits (arXiv:2607.05147)."""

    def _logits(self, blocks: Mapping[Round, _Block]) -> list[Floats]:
        logits, shifts = [], self._transitions(blocks, [block.chunk.shortlist for block in blocks.values()])
        for (each, block), shift in zip(blocks.items(), shifts, strict=True):
            each.confidence = float(shift["confidence"][0, 0]) if "confidence" in shift else None
            own, added = block.logits[each.depth], shift["logits"][0]
            logits.append(self._by_target_id(own[: len(added)] + added[: len(own)]))
        return logits


class DraftDflash2(DraftDflash):
    """The token before chooses among a row's best few."""

    def _logits(self, blocks: Mapping[Round, _Block]) -> list[Floats]:
        selector = self._head.transition
        assert isinstance(selector, Selector)
        rows = [row[: selector.vocab_size] for row in super()._logits(blocks)]
        candidates = [np.array([token for token, _ in likeliest(row, selector.top_k)], np.int64) for row in rows]
        shifts = self._transitions(blocks, [shortlist_of(tokens, self._vocabulary.size) for tokens in candidates])
        return [
            self._spread(row[tokens] + shift["logits"][0, tokens], tokens)
            for row, tokens, shift in zip(rows, candidates, shifts, strict=True)
        ]


def drafter_for(head: BlockHead) -> type[DraftDflash]:
    if head.transition is None:
        return DraftDflash
    return DraftDspark if isinstance(head.transition, Markov) else DraftDflash2
