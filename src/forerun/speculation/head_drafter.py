"""Drafts with layers that read the target's own states, as MTP and EAGLE-3 heads do.

Step k uses layer k, and the last layer again beyond them. Row i of layer k pairs the state that the
layer below gave for i with token i + k + 1. A row that holds a guess, of either, is dropped after
the round even if the guess came true, and is made again from the target's own states.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from forerun.cache.pages import PageTable
from forerun.checkpoint.types import Floats
from forerun.runner.runner import Feed, Runner
from forerun.speculation.model_drafter import ModelDrafter, Round
from forerun.speculation.protocol import Verification

_CATCH_UP_ROWS = 64  # with no draft to make, a layer waits for this many, which then share one read of it


@dataclass
class _Layer:
    cache: PageTable
    waiting: Floats  # true states from row `confirmed` on
    confirmed: int = 0


@dataclass
class _Sequence:
    layers: list[_Layer]
    guessed: Floats  # the last step's states that were made from guesses
    steps: int = 0
    open_round: Round | None = None  # one that Ctrl-C leaves open may have left anything half done

    @property
    def observed(self) -> int:
        return self.layers[0].confirmed + len(self.layers[0].waiting)


class HeadDrafter(ModelDrafter):
    trims = True

    def __init__(self, layers: Sequence[Runner], special_ids: Collection[int], vocab_size: int, size: float) -> None:
        super().__init__(special_ids, vocab_size, size)
        self._layers = layers
        self._sequences: dict[Hashable, _Sequence] = {}

    def observe(self, verification: Verification) -> None:
        key, states = verification.key, verification.rows[self.reads[0]][: verification.kept]
        if verification.start == 0:
            self.release(key)
            nothing = states[:0].copy()
            self._sequences[key] = _Sequence([_Layer(layer.new_cache(), nothing) for layer in self._layers], nothing)
        if sequence := self._sequences.get(key):
            if sequence.open_round is None and sequence.observed == verification.start:
                sequence.layers[0].waiting = np.concatenate([sequence.layers[0].waiting, states])
            else:
                self.release(key)

    def release(self, key: Hashable) -> None:
        super().release(key)
        if sequence := self._sequences.get(key):
            sequence.layers[0].confirmed = -len(sequence.layers[0].waiting) - 1  # matches no text, should Ctrl-C come
            for layer in sequence.layers:
                layer.cache.keep(0)
            del self._sequences[key]

    def next_logits(self, rounds: Sequence[Round]) -> list[Floats | None]:
        by_depth: dict[int, dict[Round, _Sequence]] = {}
        for each, sequence in self._open(rounds).items():
            if sequence.steps == each.depth and sequence.observed == len(each.request.tokens) - 1:
                by_depth.setdefault(min(each.depth, len(self._layers)), {})[each] = sequence
        logits: dict[Round, Floats] = {}
        for depth, group in by_depth.items():
            logits |= self._read(group, depth, drafting=True) if depth < len(self._layers) else self._recycle(group)
        return [logits.get(each) for each in rounds]

    def finish(self, rounds: Sequence[Round]) -> None:
        sequences = self._open(rounds)
        for sequence in sequences.values():
            for layer in sequence.layers:
                layer.cache.keep(layer.confirmed)
        for depth in range(len(self._layers)):
            behind = {each: s for each, s in sequences.items() if len(s.layers[depth].waiting) > _CATCH_UP_ROWS + depth}
            self._read(behind, depth, drafting=False)
        for sequence in sequences.values():
            sequence.steps, sequence.open_round = 0, None

    def _open(self, rounds: Sequence[Round]) -> dict[Round, _Sequence]:
        opened = {}
        for each in rounds:
            sequence = self._sequences.get(each.request.key)
            if sequence and sequence.open_round in (None, each) and sequence.observed >= 0:
                sequence.open_round, opened[each] = each, sequence
        return opened

    def _read(self, sequences: dict[Round, _Sequence], depth: int, drafting: bool) -> dict[Round, Floats]:
        """One pass of a layer over the states that it has not seen, the last of which may draft."""
        feeds, logits, is_last = {}, {}, depth + 1 == len(self._layers)
        for each, sequence in sequences.items():
            layer = sequence.layers[depth]
            states = np.concatenate([layer.waiting, sequence.guessed]) if drafting and depth else layer.waiting
            first = layer.confirmed + depth + 1
            tokens = (each.text if drafting else each.request.tokens)[first : first + len(states)]
            if 0 < len(tokens) <= layer.cache.reach - layer.confirmed:
                layer.cache.reserve(layer.confirmed + len(tokens))
                wanted = {"logits": int(drafting), "hidden": int(drafting) if is_last else len(tokens)}
                feeds[each] = Feed(layer.cache, tokens, wanted, 0, states[: len(tokens)], self.shortlist(each))
        for (each, feed), rows in zip(feeds.items(), self._layers[depth].forward(list(feeds.values())), strict=True):
            sequence = sequences[each]
            layer = sequence.layers[depth]
            true_rows = min(len(feed.tokens), max(0, len(each.request.tokens) - (layer.confirmed + depth + 1)))
            layer.cache.keep(layer.confirmed + len(feed.tokens))
            layer.confirmed, layer.waiting = layer.confirmed + true_rows, layer.waiting[true_rows:]
            if not is_last:
                above = sequence.layers[depth + 1]
                above.waiting = np.concatenate([above.waiting, rows["hidden"][:true_rows]])
            if drafting:
                sequence.guessed, logits[each] = rows["hidden"][0 if is_last else true_rows :], rows["logits"][0]
                sequence.steps += 1
        return logits

    def _recycle(self, sequences: dict[Round, _Sequence]) -> dict[Round, Floats]:
        """One more row of the last layer, from its own state and the latest guess."""
        feeds, logits = {}, {}
        for each, sequence in sequences.items():
            if (cache := sequence.layers[-1].cache).reach > cache.length:
                cache.reserve(cache.length + 1)
                wanted = {"logits": 1, "hidden": 1}
                feeds[each] = Feed(cache, each.text[-1:], wanted, 0, sequence.guessed, self.shortlist(each))
        for (each, feed), rows in zip(feeds.items(), self._layers[-1].forward(list(feeds.values())), strict=True):
            feed.cache.keep(feed.cache.length + 1)
            sequences[each].guessed, logits[each] = rows["hidden"], rows["logits"][0]
            sequences[each].steps += 1
        return logits
