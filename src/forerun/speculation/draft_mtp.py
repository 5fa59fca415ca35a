"""The model's own multi-token-prediction head drafts (DeepSeek-V3, arXiv:2412.19437).

Step k uses layer k, and the last layer again beyond them. Row i of layer k pairs the state that the
layer below gave for i with token i + k + 1. A row that holds a guess, of either, is dropped after
the round even if the guess came true, and is made again from the backbone's own states.
"""

from array import array
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from forerun.backends.ops import Shortlist
from forerun.cache.pages import PageTable
from forerun.checkpoint.types import Floats
from forerun.errors import ModelError
from forerun.runner.loaded import LoadedModel
from forerun.runner.runner import Feed
from forerun.sampling.sampler import confidence
from forerun.speculation.protocol import Drafter, DraftRequest
from forerun.speculation.shortlist import TrimmedVocabulary

_CATCH_UP_ROWS = 64  # with no draft to make, a layer waits for this many, which then share one read of it


@dataclass
class _Layer:
    cache: PageTable
    waiting: Floats  # true states from row `confirmed` on
    confirmed: int = 0


@dataclass
class _Sequence:
    layers: list[_Layer]
    vocabulary: TrimmedVocabulary
    intact: bool = True  # not after Ctrl-C in the middle of a change


@dataclass
class _Round:
    request: DraftRequest
    sequence: _Sequence
    text: "array[int]"  # with the draft so far
    guessed: Floats  # the last step's states that were made from guesses
    shortlist: Shortlist
    draft: list[int] = field(default_factory=list)

    def drafts_at(self, depth: int) -> bool:
        return len(self.draft) == depth < self.request.limit


class DraftMtp(Drafter):
    reads = ("hidden",)

    def __init__(self, model: LoadedModel, special_ids: Collection[int]) -> None:
        self._head, self._special_ids = model.head, special_ids
        self._no_rows: Floats = np.empty((0, model.config.hidden_size), np.float32)
        self._sequences: dict[Hashable, _Sequence] = {}
        self.default_length = len(model.head)

    def observe(self, key: Hashable, start: int, rows: Mapping[str, Floats]) -> None:
        if start == 0:
            self.release(key)
            layers = [_Layer(runner.new_cache(), self._no_rows) for runner in self._head]
            self._sequences[key] = _Sequence(layers, TrimmedVocabulary(self._special_ids))
        if sequence := self._sequences.get(key):
            first = sequence.layers[0]
            if sequence.intact and first.confirmed + len(first.waiting) == start:
                first.waiting = np.concatenate([first.waiting, rows["hidden"]])
            else:
                self.release(key)

    def release(self, key: Hashable) -> None:
        if sequence := self._sequences.get(key):
            sequence.intact = False
            for layer in sequence.layers:
                layer.cache.keep(0)
            del self._sequences[key]

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        rounds = {request.key: begun for request in requests if (begun := self._begin(request))}
        for depth in range(len(self._head)):
            self._read_waiting_rows(list(rounds.values()), depth)
        depth = len(self._head)
        while going := [each for each in rounds.values() if each.drafts_at(depth)]:
            self._recycle(going)
            depth += 1
        for each in rounds.values():
            for layer in each.sequence.layers:
                layer.cache.keep(layer.confirmed)
            each.sequence.intact = True
        return [rounds[request.key].draft if request.key in rounds else [] for request in requests]

    def _begin(self, request: DraftRequest) -> _Round | None:
        if not (sequence := self._sequences.get(request.key)) or not sequence.intact:
            return None
        if sequence.layers[0].confirmed + len(sequence.layers[0].waiting) != len(request.tokens) - 1:
            request = request._replace(limit=0)
        sequence.intact = False
        shortlist = sequence.vocabulary.for_text(request.tokens) if request.limit else Shortlist()
        return _Round(request, sequence, request.tokens[:], self._no_rows, shortlist)

    def _read_waiting_rows(self, rounds: Sequence[_Round], depth: int) -> None:
        """One pass of a layer over the states that it has not seen; the last row drafts."""
        feeds, fed, is_last = [], [], depth + 1 == len(self._head)
        for each in rounds:
            layer, drafts = each.sequence.layers[depth], each.drafts_at(depth)
            states = np.concatenate([layer.waiting, each.guessed]) if drafts else layer.waiting
            first = layer.confirmed + depth + 1
            tokens = (each.text if drafts else each.request.tokens)[first : first + len(states)]
            if (drafts or len(tokens) >= _CATCH_UP_ROWS) and 0 < len(tokens) <= layer.cache.reach - layer.confirmed:
                layer.cache.reserve(layer.confirmed + len(tokens))
                wanted = {"logits": int(drafts), "hidden": int(drafts) if is_last else len(tokens)}
                feeds.append(
                    Feed(layer.cache, tokens, wanted, features=states[: len(tokens)], shortlist=each.shortlist)
                )
                fed.append((each, min(len(tokens), max(0, len(each.request.tokens) - first))))
        for feed, rows, (each, true_rows) in zip(feeds, self._head[depth].forward(feeds), fed, strict=True):
            layer, each.guessed = each.sequence.layers[depth], rows["hidden"]
            layer.cache.keep(layer.confirmed + len(feed.tokens))
            layer.confirmed, layer.waiting = layer.confirmed + true_rows, layer.waiting[true_rows:]
            if not is_last:
                above = each.sequence.layers[depth + 1]
                above.waiting = np.concatenate([above.waiting, rows["hidden"][:true_rows]])
                each.guessed = rows["hidden"][true_rows:]
            if feed.wanted["logits"]:
                _extend(each, rows["logits"][0])

    def _recycle(self, rounds: Sequence[_Round]) -> None:
        """One more row of the last layer, from its own state and its own guess."""
        feeds, fed = [], []
        for each in rounds:
            if (cache := each.sequence.layers[-1].cache).reach > cache.length:
                cache.reserve(cache.length + 1)
                wanted = {"logits": 1, "hidden": 1}
                feeds.append(Feed(cache, each.draft[-1:], wanted, features=each.guessed, shortlist=each.shortlist))
                fed.append(each)
        for feed, rows, each in zip(feeds, self._head[-1].forward(feeds), fed, strict=True):
            feed.cache.keep(feed.cache.length + 1)
            each.guessed = rows["hidden"]
            _extend(each, rows["logits"][0])


def _extend(each: _Round, logits: Floats) -> None:
    try:
        token = each.request.sampler.sample(logits, each.text)
    except ModelError:
        return  # a broken head must not fail a request that the backbone can serve
    if not each.request.p_min or confidence(logits) >= each.request.p_min:
        each.draft.append(token)
        each.text.append(token)
