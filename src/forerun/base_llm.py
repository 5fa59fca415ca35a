"""The part of LLM and AsyncLLM that never waits for the engine."""

import os
from collections.abc import Iterable
from typing import Unpack

from forerun.calls import Calls
from forerun.checkpoint.setups import with_setup
from forerun.checks import check_token_ids
from forerun.engine.engine import Engine
from forerun.errors import ArgumentError, ForerunError
from forerun.loading.loader import load
from forerun.loading.runtime import Runtime
from forerun.options import ModelOptions
from forerun.options.params import ModelParams
from forerun.runner.model import Model


class BaseLLM:
    def __init__(self, model: str | os.PathLike[str], **options: Unpack[ModelOptions]) -> None:
        runtime = load(model, ModelParams.of(with_setup(model, options)))
        self._open: Runtime | None = runtime
        # These outlast close().
        self._name = runtime.name
        self._ctx_size = runtime.ctx_size
        self._vocab_size = runtime.vocab_size
        self._tokenizer = runtime.tokenizer

    def __repr__(self) -> str:
        state = f"ctx_size={self._ctx_size}" if self._open else "closed"
        return f"<{type(self).__name__} {self._name}, {state}>"

    @property
    def ctx_size(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._ctx_size

    @property
    def model(self) -> Model:
        """Single passes of the backbone and of its MTP head."""
        if refusal := self._engine.model.spec.why_no_text:
            raise ArgumentError(refusal)
        return Model(self._engine.model, self._engine.call)

    def tokenize(self, text: str) -> list[int]:
        """The ids that generate() would feed for this text."""
        if not isinstance(text, str):
            raise ArgumentError(f"tokenize takes text, not {type(text).__name__}.")
        return self._tokenizer.encode(text)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """The text of these tokens, as a reply would show it: without control tokens."""
        ids = check_token_ids(token_ids, self._vocab_size, "token_ids")
        return b"".join(map(self._tokenizer.token_bytes, ids)).decode(errors="replace")

    def _close(self) -> None:
        runtime = self._open
        self._open = None
        if runtime:
            runtime.close()

    @property
    def _runtime(self) -> Runtime:
        runtime = self._open
        if runtime is None:
            raise ForerunError("This LLM was closed. Load the model again.")
        return runtime

    @property
    def _engine(self) -> Engine:
        return self._runtime.engine

    @property
    def _calls(self) -> Calls:
        return Calls(self._runtime)
