"""The keywords that `LLM` and its methods take, for type checkers. None always means "not set".

params.py defines each option: its default, its bounds and its flags.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, TypedDict


class SpeculationOptions(TypedDict, total=False):
    spec_type: Any  # a name, names with commas between, a forerun.Drafter, or a list of those
    spec_default: bool | None
    spec_n_max: int | None
    spec_n_min: int | None
    spec_p_min: float | None
    use_mtp: bool | None


class LoadOptions(TypedDict, total=False):
    quant: str | None
    lora: str | PathLike[str] | None
    device: str | None
    threads: int | None
    ctx_size: int | None
    batch_size: int | None
    cache_ram: int | None
    cache_dir: str | PathLike[str] | None
    cache_disk: int | None
    kv_type: str | None
    kv_budget: int | str | None
    eviction: Any  # text, or a forerun.eviction.EvictionPolicy
    kv_sinks: int | None
    kv_recent: int | None


class NgramOptions(TypedDict, total=False):
    spec_ngram_simple_size_n: int | None
    spec_ngram_simple_size_m: int | None
    spec_ngram_simple_min_hits: int | None
    spec_ngram_map_k_size_n: int | None
    spec_ngram_map_k_size_m: int | None
    spec_ngram_map_k_min_hits: int | None
    spec_ngram_map_k4v_size_n: int | None
    spec_ngram_map_k4v_size_m: int | None
    spec_ngram_map_k4v_min_hits: int | None
    spec_ngram_mod_n_match: int | None
    spec_ngram_mod_n_min: int | None
    spec_ngram_mod_n_max: int | None
    lookup_cache_static: str | PathLike[str] | None
    lookup_cache_dynamic: str | PathLike[str] | None


class ModelOptions(LoadOptions, SpeculationOptions, NgramOptions, total=False):
    chat_template: str | PathLike[str] | None
    spec_draft_model: str | PathLike[str] | None


class SamplingOptions(TypedDict, total=False):
    max_tokens: int | None
    reasoning_budget: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str | int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    logprobs: int | None


class DecisionOptions(TypedDict, total=False):
    truncate: bool | None
    max_length: int | None
    parse_special: bool | None
    rotations: int | None
    calibration: Any  # a path, or a forerun.Calibration


class EmbeddingOptions(TypedDict, total=False):
    truncate: bool | None
    dimensions: int | None
    prompt_name: str | None


class RerankOptions(TypedDict, total=False):
    truncate: bool | None
    top_n: int | None
    instruction: str | None


class CallOptions(SamplingOptions, SpeculationOptions, total=False):
    kv_protect: str | Sequence[str] | None
    json_schema: Any  # a mapping, its JSON text, or any type that pydantic can describe
    regex: str | None
    grammar: str | None


class ToolOptions(TypedDict, total=False):
    """As in OpenAI's chat API. They belong to the prompt, and have no flags; replies/tools.py checks them."""

    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | Callable[..., Any] | None
    parallel_tool_calls: bool | None


class ChatOptions(CallOptions, ToolOptions, total=False):
    continue_final_message: bool | None  # whether the reply goes on from the assistant's last turn
