"""Fast LLM inference on CPUs, with speculation that never changes a token."""

from forerun.engine.results import Completion, Timings, TokenLogprobs
from forerun.engine.stream import Stream
from forerun.errors import (
    ArgumentError,
    ContextLengthError,
    ForerunError,
    ForerunWarning,
    ModelError,
    NotEnoughMemoryError,
)
from forerun.llm import LLM

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "ArgumentError",
    "Completion",
    "ContextLengthError",
    "ForerunError",
    "ForerunWarning",
    "ModelError",
    "NotEnoughMemoryError",
    "Stream",
    "Timings",
    "TokenLogprobs",
]
