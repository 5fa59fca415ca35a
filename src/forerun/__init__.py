"""Fast LLM inference on CPUs, with speculation that never changes a token."""

import importlib
from typing import TYPE_CHECKING

from forerun.errors import (
    ArgumentError,
    ContextLengthError,
    ForerunError,
    ForerunWarning,
    ModelError,
    NotEnoughMemoryError,
)

if TYPE_CHECKING:
    from forerun.async_llm import AsyncLLM
    from forerun.async_stream import AsyncStream
    from forerun.decisions.answers import Answer, Decision
    from forerun.decisions.calibration import Calibration
    from forerun.decisions.questions import Choice, Noul, Score
    from forerun.engine.results import Completion, Timings, TokenLogprobs
    from forerun.engine.stream import Stream
    from forerun.llm import LLM
    from forerun.retrieval.reranker import Ranked
    from forerun.runner.caches import Caches, MtpCaches, MtpState
    from forerun.runner.model import BackboneOutput, Model, MtpStepOutput
    from forerun.speculation.protocol import Drafter, DraftRequest, Verification

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Answer",
    "ArgumentError",
    "AsyncLLM",
    "AsyncStream",
    "BackboneOutput",
    "Caches",
    "Calibration",
    "Choice",
    "Completion",
    "ContextLengthError",
    "Decision",
    "DraftRequest",
    "Drafter",
    "ForerunError",
    "ForerunWarning",
    "Model",
    "ModelError",
    "MtpCaches",
    "MtpState",
    "MtpStepOutput",
    "NotEnoughMemoryError",
    "Noul",
    "Ranked",
    "Score",
    "Stream",
    "Timings",
    "TokenLogprobs",
    "Verification",
]

# Each is imported when it is first used, so that a command loads only what it needs.
_MODULE_OF = {
    "AsyncLLM": "forerun.async_llm",
    "AsyncStream": "forerun.async_stream",
    "Answer": "forerun.decisions.answers",
    "Decision": "forerun.decisions.answers",
    "Calibration": "forerun.decisions.calibration",
    "Choice": "forerun.decisions.questions",
    "Noul": "forerun.decisions.questions",
    "Score": "forerun.decisions.questions",
    "Completion": "forerun.engine.results",
    "Timings": "forerun.engine.results",
    "TokenLogprobs": "forerun.engine.results",
    "Stream": "forerun.engine.stream",
    "LLM": "forerun.llm",
    "Ranked": "forerun.retrieval.reranker",
    "Caches": "forerun.runner.caches",
    "MtpCaches": "forerun.runner.caches",
    "MtpState": "forerun.runner.caches",
    "BackboneOutput": "forerun.runner.model",
    "Model": "forerun.runner.model",
    "MtpStepOutput": "forerun.runner.model",
    "Drafter": "forerun.speculation.protocol",
    "DraftRequest": "forerun.speculation.protocol",
    "Verification": "forerun.speculation.protocol",
}
_PUBLIC_MODULES = ("eviction", "options")

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name in _PUBLIC_MODULES:
            return importlib.import_module(f"forerun.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'forerun' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
