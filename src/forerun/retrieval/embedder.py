"""Turns texts into requests for the engine, and their results into vectors."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from forerun.checkpoint.pipeline import Pipeline
from forerun.checkpoint.types import Floats
from forerun.checks import check_token_ids
from forerun.engine.engine import Engine
from forerun.errors import ArgumentError
from forerun.models.encoder import Encoder
from forerun.models.model_spec import ModelSpec
from forerun.options.params import EmbeddingParams
from forerun.retrieval.head import Head
from forerun.retrieval.lengths import leading_ids, too_long
from forerun.retrieval.pooling import Pooled
from forerun.text.frame import Frame


def listed_texts(texts: object, name: str) -> list[str]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise ArgumentError(f"{name} must be a list of texts, not {type(texts).__name__}.")
    listed = list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise ArgumentError(f"{name}[{index}] must be text, not {text!r:.40}.")
    return listed


def normalized(vectors: Floats) -> Floats:
    lengths = np.sqrt(np.square(vectors).sum(axis=-1, keepdims=True))
    return np.asarray(vectors / np.maximum(lengths, np.float32(1e-12)))


class Embedder:
    def __init__(self, name: str, spec: ModelSpec, pipeline: Pipeline, engine: Engine) -> None:
        self._name = name
        self._spec = spec
        self._engine = engine
        self._settings = pipeline.settings
        self._frame = Frame.of(spec.tokenizer)
        self._head = Head(pipeline.dense, spec.network.config.hidden_size, name)
        self._limit = min(engine.model.ctx_size, pipeline.settings.max_seq_length or engine.model.ctx_size)

    def prepare(self, texts: Sequence[str], params: EmbeddingParams) -> list[Pooled]:
        self._check_dimensions(params)
        frame, prompt = self._frame, self._prompt(params.prompt_name)
        whole = [prompt + text for text in ("", *texts)]
        if self._settings.do_lower_case:
            whole = [text.lower() for text in whole]
        prompt_ids, *encoded = leading_ids(self._spec.tokenizer, whole, self._limit)
        skipped = len(frame.before) + len(prompt_ids) if prompt and not self._settings.include_prompt else 0
        return [self._request(index, ids, params, skipped) for index, ids in enumerate(encoded)]

    def prepare_ids(self, texts: Sequence[Sequence[int]], params: EmbeddingParams) -> list[Pooled]:
        self._check_dimensions(params)
        frame = self._frame
        if not all(map(frame.surrounds, texts)):
            raise ArgumentError(
                f"The input has token ids that lack the first and last tokens of {self._name}, so they are probably "
                "another tokenizer's. Send text: in LangChain, set check_embedding_ctx_length=False."
            )
        inner = (ids[len(frame.before) : len(ids) - len(frame.after)] for ids in texts)
        return [self._request(index, ids, params) for index, ids in enumerate(inner)]

    def vectors(self, finished: Sequence[Pooled], params: EmbeddingParams) -> Floats:
        vectors = np.array([self._head(request) for request in finished], np.float32).reshape(-1, self._head.width)
        vectors = np.ascontiguousarray(vectors[:, : params.dimensions])
        return normalized(vectors) if self._settings.normalize else vectors

    def _check_dimensions(self, params: EmbeddingParams) -> None:
        if (params.dimensions or 0) > self._head.width:
            raise ArgumentError(f"dimensions is {params.dimensions}, but {self._name} has only {self._head.width}.")

    def _prompt(self, name: str | None) -> str:
        prompts = self._settings.prompts
        if name is not None and name not in prompts:
            known = f"It has: {', '.join(prompts)}" if prompts else "Its files name none: put it before each text"
            raise ArgumentError(f"{self._name} has no prompt named {name!r:.60}. {known}.")
        return prompts.get(name or self._settings.default_prompt_name or "", "")

    def _request(self, index: int, text: Sequence[int], params: EmbeddingParams, skipped: int = 0) -> Pooled:
        frame, network = self._frame, self._spec.network
        room = self._limit - len(frame.before) - len(frame.after)
        if len(text) > room and not params.truncate:
            raise too_long(f"Input {index}", self._name, self._limit)
        ids = [*frame.before, *text[:room], *frame.after]
        if not ids:
            raise ArgumentError(f"Input {index} is empty.")
        if min(ids) < 0 or max(ids) >= network.config.vocab_size:
            check_token_ids(ids, network.config.vocab_size, f"Input {index}")
        request = Pooled(ids, self._engine.new_cache(), self._settings.pooling, skipped)
        if isinstance(network, Encoder):
            request.features = partial(network.features, len(ids))
        return request
