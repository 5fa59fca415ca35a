"""What one model can do for retrieval."""

from functools import cached_property

from forerun.engine.engine import Engine
from forerun.errors import ArgumentError
from forerun.models.model_spec import ModelSpec
from forerun.retrieval.embedder import Embedder
from forerun.retrieval.reranker import Reranker, judging_pipeline


class Retriever:
    def __init__(self, name: str, spec: ModelSpec, engine: Engine) -> None:
        self._name, self._spec, self._engine = name, spec, engine
        if pipeline := spec.checkpoint.pipeline:  # a fault in its files shows now, and not at the first call
            _ = self.reranker if pipeline.ranks else self.embedder

    @cached_property
    def embedder(self) -> Embedder:
        pipeline = self._spec.checkpoint.pipeline
        if pipeline is None or pipeline.ranks:
            raise ArgumentError(
                f"{self._name} is not an embedding model. Use one such as sentence-transformers/all-MiniLM-L6-v2."
            )
        return Embedder(self._name, self._spec, pipeline, self._engine)

    @cached_property
    def reranker(self) -> Reranker:
        spec, pipeline = self._spec, self._spec.checkpoint.pipeline
        if pipeline is None and spec.family.judge:
            pipeline = judging_pipeline(spec, spec.family.judge)
        if pipeline is None or not pipeline.ranks:
            raise ArgumentError(
                f"{self._name} is not a reranking model. Use one such as cross-encoder/ms-marco-MiniLM-L6-v2."
            )
        return Reranker(self._name, spec, pipeline, self._engine)
