"""Scores documents for a query: with an encoder that reads each pair, or a decoder that is asked for yes or no."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from forerun.checkpoint.pipeline import Dense, Pipeline
from forerun.checks import check_token_ids
from forerun.engine.engine import Engine
from forerun.errors import ArgumentError, ModelError
from forerun.models.encoder import Encoder
from forerun.models.family import Judge
from forerun.models.model_spec import ModelSpec
from forerun.options.params import RerankParams
from forerun.retrieval.head import Head
from forerun.retrieval.lengths import leading_ids, shared_room, too_long
from forerun.retrieval.pooling import Pooled
from forerun.text.frame import Frame


@dataclass(frozen=True)
class Ranked:
    index: int  # among the documents that were given
    relevance_score: float


def judging_pipeline(spec: ModelSpec, judge: Judge) -> Pipeline:
    """For a reranker that was released as a language model: two rows of its output head are its scorer."""
    tokens = [spec.tokenizer.core.token_to_id(answer) for answer in judge.answers]
    if None in tokens:
        raise ModelError(
            f"{spec.checkpoint.name} has no tokens for {' and '.join(judge.answers)}, so it cannot rerank."
        )
    head = spec.network.lm_head.as_stored()
    return Pipeline(dense=(Dense(head.reordered(np.array(tokens))),), ranks=True)


class Reranker:
    def __init__(self, name: str, spec: ModelSpec, pipeline: Pipeline, engine: Engine) -> None:
        self._name = name
        self._spec = spec
        self._engine = engine
        self._settings = pipeline.settings
        self._head = Head(pipeline.dense, spec.network.config.hidden_size, name)
        self._limit = min(engine.model.ctx_size, pipeline.settings.max_seq_length or engine.model.ctx_size)
        if self._head.width not in ((1, 2) if spec.family.judge else (1,)):
            raise ModelError(f"{name} gives {self._head.width} scores for a text, and a reranker gives one.")
        if spec.network.is_causal and not spec.family.judge:
            raise ModelError(f"{name} scores texts, but Forerun knows no reranking prompt for its family.")

    def prepare(self, query: str, documents: Sequence[str], params: RerankParams) -> list[Pooled]:
        if judge := self._spec.family.judge:
            return list(self._questions(judge, query, documents, params))
        if params.instruction:
            raise ArgumentError(f"{self._name} takes no instruction. Drop it.")
        return list(self._pairs(query, documents, params))

    def ranking(self, finished: Sequence[Pooled], params: RerankParams) -> list[Ranked]:
        """The best first, and among equals the earliest."""
        logits = [self._logit(request) for request in finished]
        order = sorted(range(len(logits)), key=lambda index: -logits[index])[: params.top_n]
        return [Ranked(index, self._score(logits[index])) for index in order]

    def _logit(self, request: Pooled) -> float:
        yes, *no = self._head(request).tolist()
        return float(yes - sum(no))

    def _score(self, logit: float) -> float:
        return 1 / (1 + math.exp(min(-logit, 700))) if self._settings.sigmoid else logit

    def _pairs(self, query: str, documents: Sequence[str], params: RerankParams) -> Iterator[Pooled]:
        network, frame = self._spec.network, Frame.of(self._spec.tokenizer)
        assert isinstance(network, Encoder)
        room = self._limit - len(frame.before) - len(frame.between) - len(frame.after)
        asked, *encoded = leading_ids(self._spec.tokenizer, [query, *documents], self._limit)
        for index, document in enumerate(encoded):
            self._check_length(index, len(asked) + len(document), room, params)
            kept = shared_room(len(asked), len(document), room)
            first = [*frame.before, *asked[: kept[0]], *frame.between]
            second = [*document[: kept[1]], *frame.after]
            request = Pooled(self._checked(first + second), self._engine.new_cache(), "cls")
            request.features = partial(network.features, len(first), len(second))
            yield request

    def _questions(self, judge: Judge, query: str, documents: Sequence[str], params: RerankParams) -> Iterator[Pooled]:
        tokenizer = self._spec.tokenizer
        opening, closing = tokenizer.encode_each([judge.opening, judge.closing])
        room = self._limit - len(opening) - len(closing)
        write = partial(judge.pair.format, instruction=params.instruction or judge.instruction, query=query)
        [heading] = leading_ids(tokenizer, [write(document="")], self._limit, literal=True)
        if len(heading) >= room:
            raise ArgumentError(f"The query leaves no room for a document in the {self._limit:,} tokens. Shorten it.")
        pairs = [write(document=document) for document in documents]
        for index, pair in enumerate(leading_ids(tokenizer, pairs, self._limit, literal=True)):
            self._check_length(index, len(pair), room, params)
            request = Pooled(self._checked([*opening, *pair[:room], *closing]), self._engine.new_cache(), "lasttoken")
            request.cached = True  # they all start with the query
            yield request

    def _check_length(self, index: int, tokens: int, room: int, params: RerankParams) -> None:
        if tokens > room and (room < 2 or not params.truncate):
            raise too_long(f"With the query, document {index}", self._name, self._limit)

    def _checked(self, ids: list[int]) -> list[int]:
        vocab_size = self._spec.network.config.vocab_size
        return ids if max(ids) < vocab_size else check_token_ids(ids, vocab_size, "The text")
