"""Drafts with layers that read the target's own states, as MTP and EAGLE-3 heads do.

Step k uses layer k, and the last layer again beyond them. Row i of layer k pairs the state that the
layer below gave for i with token i + k + 1. A row that holds a guess, of either, is dropped after
the round even if the guess came true, and is made again from the target's own states.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.cache.boundaries import Text, common_length
from forerun.cache.manager import SequenceCache
from forerun.checkpoint.types import Floats
from forerun.runner.runner import Chunk, Runner
from forerun.speculation.model_drafter import SHORT_BACKLOG, ModelDrafter, Round
from forerun.speculation.protocol import DraftRequest, Verification
from forerun.speculation.shortlist import Vocabulary

_MOST_WAITING_ROWS = 4096  # if nobody has them read, they are dropped, and the head goes on without that context


class _Rows:
    """A queue that copies nothing until it is read: a whole prompt may wait here for many steps."""

    def __init__(self, empty: Floats) -> None:
        self._parts, self._count = [empty], 0

    def __len__(self) -> int:
        return self._count

    def add(self, rows: Floats) -> None:
        self._parts.append(rows.copy())  # a view would keep the whole batch's output alive
        self._count += len(rows)

    def joined(self) -> Floats:
        self._parts = [np.concatenate(self._parts)] if len(self._parts) > 1 else self._parts
        return self._parts[0]

    def drop(self, count: int) -> None:
        self._parts, self._count = [self.joined()[count:]], self._count - count


@dataclass
class _Layer:
    cache: SequenceCache
    waiting: _Rows  # true states from row `confirmed` on
    confirmed: int = 0


@dataclass(eq=False)
class _HeadSequence:
    text: Text
    skipped: int  # the target took these from the prompt cache, which had no rows of the head for them
    layers: list[_Layer]
    guessed: Floats  # the last step's states that were made from guesses
    steps: int = 0

    @property
    def observed(self) -> int:
        return self.skipped + self.layers[0].confirmed + len(self.layers[0].waiting)


class HeadDrafter(ModelDrafter):
    trims = True
    reading_share = 0.2  # such rows only leave keys and values

    def __init__(
        self, layers: Sequence[Runner], vocabulary: Vocabulary, size: float, target_ids: NDArray[np.int64] | None = None
    ) -> None:
        super().__init__(vocabulary, size, target_ids)
        self._layers = layers
        self._sequences: dict[Hashable, _HeadSequence] = {}

    def observe(self, verification: Verification) -> None:
        key, states = verification.key, verification.rows[self.reads[0]][: verification.kept]
        sequence = self._sequences.get(key)
        if sequence and (
            len(sequence.layers[0].waiting) > _MOST_WAITING_ROWS or self._overflows(sequence.skipped, verification)
        ):
            self._free(key)
            sequence = None
        if not sequence or sequence.observed != verification.start:
            self.release(key)
            sequence = self._begin(verification, states[:0].copy())
        sequence.layers[0].waiting.add(states)
        super().observe(verification)

    def release(self, key: Hashable) -> None:
        super().release(key)
        sequence = self._sequences.get(key)
        try:
            if sequence and not sequence.skipped:
                self._hand_to_prompt_cache(sequence)
        finally:
            self._free(key)

    def backlog(self, request: DraftRequest) -> int:
        sequence = self._sequences.get(request.key)
        return len(request.tokens) - 1 - (sequence.skipped + sequence.layers[0].confirmed if sequence else 0)

    def next_logits(self, rounds: Sequence[Round]) -> list[Floats | None]:
        by_depth: dict[int, dict[_HeadSequence, Round]] = {}
        for sequence, each in self._open(rounds).items():
            if sequence.steps == each.depth and sequence.observed == len(each.request.tokens) - 1:
                by_depth.setdefault(min(each.depth, len(self._layers)), {})[sequence] = each
        logits: dict[Round, Floats] = {}
        for depth, group in by_depth.items():
            logits |= self._read(group, depth) if depth < len(self._layers) else self._recycle(group)
        return [self._by_target_id(logits[each]) if each in logits else None for each in rounds]

    def finish(self, rounds: Sequence[Round]) -> None:
        sequences = self._open(rounds)
        for sequence in sequences:
            for layer in sequence.layers:
                layer.cache.keep(layer.confirmed)
        for depth in range(len(self._layers)):
            self._read({s: None for s in sequences if len(s.layers[depth].waiting) > SHORT_BACKLOG}, depth)
        for sequence in sequences:
            sequence.steps = 0

    def _overflows(self, skipped: int, verification: Verification) -> bool:
        """It then starts afresh. A head sees the context through the target's states, and loses little."""
        return self.window is not None and verification.start + verification.kept - skipped > self.window

    def _begin(self, verification: Verification, nothing: Floats) -> _HeadSequence:
        """The prompt cache counts a row only if the tokens that it looks ahead to match, so no state need be kept."""
        text = Text(verification.tokens, verification.scope, (verification.prompt_length,))
        start = verification.start
        layers = [_Layer(runner.new_cache(), _Rows(nothing)) for runner in self._layers]
        sequence = self._sequences[verification.key] = _HeadSequence(text, 0, layers, nothing)
        for runner, layer in zip(self._layers, layers, strict=True):
            runner.prompts.recall(layer.cache, text, 0 if self._overflows(0, verification) else start)
        if any(layer.cache.length < start for layer in layers) and not self._overflows(0, verification):
            self._fork(sequence, start)
        sequence.skipped = start if any(layer.cache.length < start for layer in layers) else 0
        for layer in layers:
            layer.confirmed = start - sequence.skipped
            layer.cache.keep(layer.confirmed)
        return sequence

    def _fork(self, sequence: _HeadSequence, start: int) -> None:
        """The target may have taken its prefix from a running sequence, whose rows no prompt cache has yet."""
        text = sequence.text
        for other in self._sequences.values():
            if other is sequence or other.skipped or other.observed < start or other.text.scope != text.scope:
                continue
            if common_length(other.text.tokens, text.tokens) >= start + len(self._layers):
                for depth, (ours, theirs) in enumerate(zip(sequence.layers, other.layers, strict=True)):
                    if theirs.confirmed < start:
                        self._read({other: None}, depth)
                    ours.cache.keep(0)
                    ours.cache.fork(theirs.cache, start)
                return

    def _open(self, rounds: Sequence[Round]) -> dict[_HeadSequence, Round]:
        return {self._sequences[each.request.key]: each for each in rounds if each.request.key in self._sequences}

    def _hand_to_prompt_cache(self, sequence: _HeadSequence) -> None:
        for depth, (runner, layer) in enumerate(zip(self._layers, sequence.layers, strict=True)):
            if runner.prompts.enabled:
                layer.cache.keep(layer.confirmed)  # a step that failed may have left guesses
                self._read({sequence: None}, depth)
                runner.prompts.retire(layer.cache, sequence.text)

    def _free(self, key: Hashable) -> None:
        if sequence := self._sequences.pop(key, None):
            for layer in sequence.layers:
                layer.cache.keep(0)

    def _read(self, sequences: Mapping[_HeadSequence, Round | None], depth: int) -> dict[Round, Floats]:
        """One pass of a layer over the states that it has not seen. In a round, the last of them drafts."""
        chunks, logits, is_last = {}, {}, depth + 1 == len(self._layers)
        for sequence, each in sequences.items():
            layer = sequence.layers[depth]
            states = layer.waiting.joined()
            states = np.concatenate([states, sequence.guessed]) if each and depth else states
            first = sequence.skipped + layer.confirmed + depth + 1
            tokens = (each.text if each else sequence.text.tokens)[first : first + len(states)]
            if tokens and layer.cache.reserve(layer.confirmed + len(tokens)):
                wanted = {"logits": int(bool(each)), "hidden": int(bool(each)) if is_last else len(tokens)}
                shortlist = self.shortlist(each) if each else b""
                chunks[sequence] = Chunk(layer.cache, tokens, wanted, 0, states[: len(tokens)], shortlist)
        for (sequence, chunk), rows in zip(
            chunks.items(), self._layers[depth].forward(list(chunks.values())), strict=True
        ):
            layer = sequence.layers[depth]
            first = sequence.skipped + layer.confirmed + depth + 1
            true_rows = min(len(chunk.tokens), max(0, len(sequence.text.tokens) - first))
            layer.cache.keep(layer.confirmed + len(chunk.tokens))
            layer.confirmed += true_rows
            layer.waiting.drop(true_rows)
            if not is_last:
                sequence.layers[depth + 1].waiting.add(rows["hidden"][:true_rows])
            if each := sequences[sequence]:
                sequence.guessed, logits[each] = rows["hidden"][0 if is_last else true_rows :], rows["logits"][0]
                sequence.steps += 1
        return logits

    def _recycle(self, sequences: Mapping[_HeadSequence, Round]) -> dict[Round, Floats]:
        """One more row of the last layer, from its own state and the latest guess."""
        chunks, logits = {}, {}
        for sequence, each in sequences.items():
            cache = sequence.layers[-1].cache
            if cache.reserve(cache.length + 1):
                wanted = {"logits": 1, "hidden": 1}
                chunks[sequence] = Chunk(cache, each.text[-1:], wanted, 0, sequence.guessed, self.shortlist(each))
        for (sequence, chunk), rows in zip(
            chunks.items(), self._layers[-1].forward(list(chunks.values())), strict=True
        ):
            chunk.cache.keep(chunk.cache.length + 1)
            sequence.guessed, logits[sequences[sequence]] = rows["hidden"], rows["logits"][0]
            sequence.steps += 1
        return logits
