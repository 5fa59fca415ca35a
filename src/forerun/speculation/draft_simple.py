"""A smaller model drafts token by token (Leviathan et al., arXiv:2211.17192).

It samples with the request's own sampler and noise, so at any temperature it tends to draw the very
token that the target will.
"""

from array import array
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from forerun.cache.pages import PageTable
from forerun.errors import ArgumentError, ModelError
from forerun.runner.blueprint import Blueprint
from forerun.runner.loaded import LoadedModel
from forerun.runner.runner import Feed
from forerun.sampling.sampler import confidence
from forerun.speculation.protocol import Drafter, DraftRequest


def check_same_tokenizer(target: Blueprint, draft: Blueprint) -> None:
    """Ids that only one model has are harmless: they are never passed to the other."""
    ours, theirs = target.tokenizer.spellings(), draft.tokenizer.spellings()
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            raise ArgumentError(
                f"{draft.checkpoint.name} cannot draft for {target.checkpoint.name}: their tokenizers differ "
                f"(token {token} is {theirs[token]!r} in one and {ours[token]!r} in the other). "
                "Use a draft model of the same family."
            )
    if ours and theirs and abs(len(ours) - len(theirs)) > 128:
        raise ArgumentError(
            f"{draft.checkpoint.name} cannot draft for {target.checkpoint.name}: their tokenizers differ "
            f"({len(theirs):,} tokens against {len(ours):,}). Use a draft model of the same family."
        )


@dataclass
class _Sequence:
    cache: PageTable
    tokens: "array[int]" = field(default_factory=lambda: array("i"))  # the text, then our guesses
    confirmed: int = 0  # how many of them are the text

    def follow(self, text: "array[int]") -> None:
        """Takes up the text, keeping the cached rows of guesses that came true."""
        agreed, reusable = self.confirmed, min(self.cache.length, len(text) - 1)
        while agreed < reusable and self.tokens[agreed] == text[agreed]:
            agreed += 1
        self.cache.keep(min(agreed, reusable))
        self.tokens[self.confirmed :] = text[self.confirmed :]
        self.confirmed = len(text)


class DraftSimple(Drafter):
    default_length = 3

    def __init__(self, model: LoadedModel, target_vocab_size: int, batch_size: int) -> None:
        self._model, self._batch_size = model, batch_size
        self._vocab_size = min(model.config.vocab_size, target_vocab_size)
        self._sequences: dict[Hashable, _Sequence] = {}

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in requests]
        active = [(request, draft) for request, draft in zip(requests, drafts, strict=True) if self._prepare(request)]
        while active:
            active = list(self._advance(active))
        return drafts

    def release(self, key: Hashable) -> None:
        if sequence := self._sequences.get(key):
            sequence.cache.keep(0)
            del self._sequences[key]

    def _prepare(self, request: DraftRequest) -> bool:
        sequence = self._sequences.setdefault(request.key, _Sequence(self._model.backbone.new_cache()))
        sequence.follow(request.tokens)
        # A token that this model lacks ends drafting for the sequence, since it could never be fed.
        return max(sequence.tokens[sequence.cache.length :]) < self._vocab_size

    def _advance(self, active: list[tuple[DraftRequest, list[int]]]) -> Iterator[tuple[DraftRequest, list[int]]]:
        """One pass, in which each sequence catches up or drafts a token. Yields those that go on."""
        feeds, fed = [], []
        for request, draft in active:
            sequence = self._sequences[request.key]
            cache, length = sequence.cache, len(sequence.tokens)
            if length <= min(cache.reach, self._model.config.max_position_embeddings):
                end = min(length, cache.length + max(2, self._batch_size // len(active)))
                cache.reserve(end)
                wanted = {"logits": int(end == length and request.limit > 0)}
                undo = max(0, end - sequence.confirmed + 1)  # as far back as follow() goes
                feeds.append(Feed(cache, sequence.tokens[cache.length : end], wanted, undo))
                fed.append((request, draft, sequence))
        for feed, rows, (request, draft, sequence) in zip(feeds, self._model.backbone.forward(feeds), fed, strict=True):
            feed.cache.keep(feed.cache.length + len(feed.tokens))
            if feed.wanted["logits"]:
                row = rows["logits"][0, : self._vocab_size]
                try:
                    token = request.sampler.sample(row, sequence.tokens)
                except ModelError:
                    continue  # a broken drafter must not fail a request that the target can serve
                if request.p_min and confidence(row) < request.p_min:
                    continue
                draft.append(token)
                sequence.tokens.append(token)
            if len(draft) < min(request.limit, self._model.backbone.max_undo):
                yield request, draft
