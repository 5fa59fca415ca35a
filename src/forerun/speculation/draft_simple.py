"""A smaller model drafts token by token (Leviathan et al., arXiv:2211.17192)."""

from array import array
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from forerun.cache.boundaries import Text
from forerun.cache.manager import SequenceCache
from forerun.cache.prompts import SHORTEST_SHARED
from forerun.cache.scope import Scope
from forerun.checkpoint.types import Floats
from forerun.runner.loaded import LoadedModel
from forerun.runner.runner import Chunk
from forerun.speculation.model_drafter import SHORT_BACKLOG, ModelDrafter, Round
from forerun.speculation.protocol import DraftRequest
from forerun.speculation.shortlist import Vocabulary

_SINKS = 4


@dataclass(eq=False)
class _DraftSequence:
    cache: SequenceCache
    scope: Scope
    prompt_length: int
    tokens: "array[int]" = field(default_factory=lambda: array("i"))  # the text, then guesses
    confirmed: int = 0  # how many of them are the text
    skipped: int = 0  # tokens of the text that it leaves out

    def follow(self, text: "array[int]", guesses: int) -> None:
        """Takes up the text and its draft, keeping the cached rows that agree with them."""
        agreed, reusable = self.confirmed, min(self.cache.length, len(text) - 1)
        while agreed < reusable and self.tokens[agreed] == text[agreed]:
            agreed += 1
        self.cache.keep(min(agreed, reusable))
        self.tokens[self.confirmed :] = text[self.confirmed :]
        self.confirmed = len(text) - guesses

    def cache_text(self) -> Text:
        return Text(self.tokens[: self.confirmed], self.scope, (self.prompt_length - self.skipped,))


def _without(text: "array[int]", skipped: int) -> "array[int]":
    return text[:_SINKS] + text[_SINKS + skipped :] if skipped else text


class DraftSimple(ModelDrafter):
    def __init__(self, model: LoadedModel, vocabulary: Vocabulary, size: float, batch_size: int) -> None:
        super().__init__(vocabulary, size)
        self._vocab_size = min(model.config.vocab_size, vocabulary.size)
        self._runner, self._context, self._batch_size = model.backbone, model.config.max_position_embeddings, batch_size
        self._sequences: dict[Hashable, _DraftSequence] = {}

    def backlog(self, request: DraftRequest) -> int:
        sequence, skipped = self._sequences.get(request.key), self._skipped(request)
        if sequence and sequence.skipped == skipped:
            read = min(sequence.confirmed, sequence.cache.length)
        else:
            read = self._runner.prompts.known(Text(_without(request.tokens, skipped), request.scope, ends=()))
        return max(1, len(request.tokens) - skipped - read)

    def _skipped(self, request: DraftRequest) -> int:
        """Under a KV budget it reads only the end of the text, and starts again whenever that has doubled."""
        if self.window is None:
            return 0
        most = min(self.window, self._context) * 7 // 8  # the rest is for guesses
        return max(0, -(-(len(request.tokens) - most) // (most // 2))) * (most // 2)

    def next_logits(self, rounds: Sequence[Round]) -> list[Floats | None]:
        logits: dict[Round, Floats] = {}
        reading = self._following([each for each in rounds if each.depth < self._runner.max_undo])
        while reading:
            found = self._read(reading, drafting=True)
            logits |= {each: rows[0, : self._vocab_size] for each, rows in found.items() if len(rows)}
            reading = [each for each in found if each not in logits]
        return [logits.get(each) for each in rounds]

    def finish(self, rounds: Sequence[Round]) -> None:
        def is_due(request: DraftRequest) -> bool:
            return self.backlog(request) > (1 if len(request.tokens) == request.prompt_length else SHORT_BACKLOG)

        behind = [Round(each.request, each.request.tokens, each.trimmed) for each in rounds if is_due(each.request)]
        self._read(self._following(behind), drafting=False)

    def release(self, key: Hashable) -> None:
        super().release(key)
        if sequence := self._sequences.pop(key, None):
            try:
                if not sequence.cache.state:
                    self._runner.prompts.retire(sequence.cache, sequence.cache_text())
            finally:
                sequence.cache.keep(0)

    def _following(self, rounds: Sequence[Round]) -> list[Round]:
        """Those that can be read now."""
        ready: dict[_DraftSequence, Round] = {}
        for each in rounds:
            if self._follow(each, ready):
                ready[self._sequences[each.request.key]] = each
        return list(ready.values())

    def _start(self, sequence: _DraftSequence, readers: Collection[_DraftSequence]) -> bool:
        """From the prompt cache, or another sequence. False if one of the readers is about to have more of it."""
        cache, text, prompts = sequence.cache, sequence.cache_text(), self._runner.prompts
        most = len(text.tokens) - 1
        source, furthest, coming = None, prompts.resumable(cache, text, most), 0
        for other in self._sequences.values():
            if other is not sequence and other.tokens[:SHORTEST_SHARED] == text.tokens[:SHORTEST_SHARED]:
                shared = min(most, prompts.boundaries.shared_rows(other.cache_text(), text))
                position = min(shared, other.cache.length)
                if position > furthest and position >= other.cache.earliest:
                    source, furthest = other, position
                if other in readers and position < shared:
                    coming = max(coming, shared)
        if coming >= furthest + SHORTEST_SHARED:
            return False
        if not (source and cache.fork(source.cache, furthest)):
            prompts.recall(cache, text, most)
        return True

    def _follow(self, each: Round, readers: Collection[_DraftSequence]) -> bool:
        """A text that outgrows this model, or has a token that it lacks, gets no more drafts."""
        skipped = self._skipped(each.request)
        if len(each.text) - skipped > min(self._context, self.window or self._context):
            return False
        fresh = _DraftSequence(self._runner.new_cache(), each.request.scope, each.request.prompt_length)
        sequence = self._sequences.setdefault(each.request.key, fresh)
        if not sequence.cache.length or sequence.skipped != skipped:
            text = _without(each.request.tokens, skipped)
            sequence.cache.keep(0)
            sequence.tokens, sequence.confirmed, sequence.skipped = text[:], len(text), skipped
            if not self._start(sequence, readers):
                return False
        sequence.follow(_without(each.text, skipped), len(each.text) - len(each.request.tokens))
        return max(sequence.tokens[sequence.cache.length :]) < self._vocab_size

    def _read(self, rounds: Sequence[Round], drafting: bool) -> dict[Round, Floats]:
        """One pass over a chunk of each text that has room. One that is read to its end can have logits."""
        chunks = {}
        for each in rounds:
            sequence = self._sequences[each.request.key]
            cache, length = sequence.cache, len(sequence.tokens)
            if cache.fits(length):
                end = min(length, cache.barrier, cache.length + max(2, self._batch_size // len(rounds)))
                cache.reserve(end)
                undo = max(0, end - sequence.confirmed + 1)  # as far back as follow() goes
                wanted = {"logits": int(drafting and end == length)}
                chunks[each] = Chunk(
                    cache, sequence.tokens[cache.length : end], wanted, undo, None, self.shortlist(each)
                )
        results = self._runner.forward(list(chunks.values()))
        for chunk in chunks.values():
            chunk.cache.keep(chunk.cache.length + len(chunk.tokens))
        return {each: rows["logits"] for each, rows in zip(chunks, results, strict=True)}
