"""Every option, defined once. Python's keywords, the flags and the server's fields are all checked by these."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, TypeAlias

from forerun.options import parsers
from forerun.options.fields import Params, option
from forerun.options.parsers import SPEC_TYPES, AnswerSchema, ByteSize

Name: TypeAlias = str | PathLike[str]

CACHE_OPTIONS = frozenset({"cache_ram", "cache_dir", "cache_disk"})
CONSTRAINTS = ("json_schema", "regex", "grammar")  # each governs the whole answer
_DEVICES = "cpu, gpu, cuda:N, mps, xpu, npu or torch-cpu"
NO_DRAFT_MODEL = "none"


def _path(flags: str, help: str) -> Any:
    return option(flags, help, parse=parsers.path, must_be="a path or a model name")


def _ngram_size(flag: str, help: str, default: int, low: int = 1) -> Any:
    return option(f"--spec-ngram-{flag}", help, default, low=low, high=1024)


@dataclass(frozen=True, kw_only=True)
class SpeculationParams(Params):
    """Set when a model is loaded; a call may set them again for itself."""

    spec_type: tuple[Any, ...] = option(
        "--spec-type",
        f"How to draft; repeatable. One or more of {', '.join(SPEC_TYPES)}.",
        ("auto",),
        parse=parsers.spec_types,
        must_be=f"one of {', '.join(SPEC_TYPES)}; a list of them; or in Python a Drafter",
    )
    spec_default: bool = option("--spec-default", "llama.cpp's name for ngram-mod.", False)
    spec_n_max: int | None = option("--draft-max --spec-draft-n-max --draft --draft-n", "Longest draft.", high=1024)
    spec_n_min: int = option("--draft-min --spec-draft-n-min --draft-n-min", "Discard shorter drafts.", 0, high=1024)
    spec_p_min: float = option(
        "--draft-p-min --spec-draft-p-min", "A draft model stops below this confidence.", 0, high=1
    )
    use_mtp: bool | None = option(
        "--use-mtp/--no-use-mtp", "Insist on drafting with the model's MTP head, or never use it."
    )


@dataclass(frozen=True, kw_only=True)
class LoadParams(Params):
    quant: Literal["q8_0", "q6_k", "q5_k_m", "q5_0", "q4_k_m", "q4_0", "bf16", "f16", "f32"] | None = option(
        "--quant", "Convert float weights to this type.", advice="for another type, load a GGUF file of it"
    )
    lora: Name | None = _path("--lora", "A LoRA adapter to merge in: a PEFT folder or repository, or a GGUF file.")
    device: str = option("--device", f"Where to run: {_DEVICES}.", "cpu", parse=parsers.device, must_be=_DEVICES)
    threads: int | None = option(
        "-t --threads", "Threads; by default, the cores that the process may use.", low=1, high=1024, unset=-1
    )
    ctx_size: int | None = option(
        "-c --ctx-size", "Tokens of prompt plus reply; by default the model's, if it fits.", low=2, unset=0
    )
    batch_size: int = option("-b --batch-size", "Prompt tokens in one pass.", 256, low=1)
    cache_ram: int | None = option(
        "--cache-ram -cram", "MiB for the prompt cache, or 0 for none; by default up to 4096.", unset=-1
    )
    cache_dir: Name | None = _path("--cache-dir", "A folder that keeps the prompt cache across restarts.")
    cache_disk: int = option("--cache-disk", "MiB for the files in that folder.", 10240, low=1)
    kv_type: Literal["f16", "f32", "q8_0"] = option("--kv-type", "Type of the KV cache.", "f16")
    kv_budget: int | ByteSize | None = option(
        "--kv-budget",
        "Evict to keep this many tokens, or a size such as 2GiB. Lossy.",
        parse=parsers.kv_budget,
        must_be="a number of tokens, or a size such as 512MiB or 2GiB",
    )
    eviction: Any = option(
        "--eviction", "What to keep: a policy, or a vote such as lru:0.4,h2o:0.6.", parse=parsers.unchecked
    )
    kv_sinks: int | None = option("--kv-sinks", "First tokens that are never evicted; 4 by default.")
    kv_recent: int | None = option(
        "--kv-recent", "Newest tokens that are never evicted; by default a quarter of the free budget."
    )


@dataclass(frozen=True, kw_only=True)
class NgramParams(Params):
    """The sizes and tables of the n-gram types, which all calls share."""

    spec_ngram_simple_size_n: int = _ngram_size("simple-size-n", "Tokens to match.", 12)
    spec_ngram_simple_size_m: int = _ngram_size("simple-size-m", "Tokens to draft.", 48)
    spec_ngram_simple_min_hits: int = _ngram_size("simple-min-hits", "Unused, as in llama.cpp.", 1)
    spec_ngram_map_k_size_n: int = _ngram_size("map-k-size-n", "Tokens to match.", 12)
    spec_ngram_map_k_size_m: int = _ngram_size("map-k-size-m", "Tokens to draft.", 48)
    spec_ngram_map_k_min_hits: int = _ngram_size("map-k-min-hits", "Unused, as in llama.cpp.", 1)
    spec_ngram_map_k4v_size_n: int = _ngram_size("map-k4v-size-n", "Tokens to match.", 12)
    spec_ngram_map_k4v_size_m: int = _ngram_size("map-k4v-size-m", "Tokens to draft.", 48)
    spec_ngram_map_k4v_min_hits: int = _ngram_size("map-k4v-min-hits", "Matches of a key before it drafts.", 1)
    spec_ngram_mod_n_match: int = _ngram_size("mod-n-match", "Tokens to match.", 24)
    spec_ngram_mod_n_min: int = _ngram_size("mod-n-min", "Discard shorter drafts.", 48, low=0)
    spec_ngram_mod_n_max: int = _ngram_size("mod-n-max", "Tokens to draft.", 64, low=0)
    lookup_cache_static: Name | None = _path("-lcs --lookup-cache-static", "A corpus's table for ngram-cache.")
    lookup_cache_dynamic: Name | None = _path(
        "-lcd --lookup-cache-dynamic", "A table that ngram-cache reads and adds to."
    )


@dataclass(frozen=True, kw_only=True)
class ModelParams(NgramParams, SpeculationParams, LoadParams):
    chat_template: Name | None = _path(
        "--chat-template --chat-template-file", "A Jinja file, in place of the model's template."
    )
    spec_draft_model: Name | None = _path(
        "--draft-model --spec-draft-model --model-draft -md --spec-draft-hf -hfd",
        "A smaller model with the same tokenizer, or a draft head; none, to look for no head.",
    )

    @property
    def draft_model(self) -> Name | None:
        return None if self.spec_draft_model == NO_DRAFT_MODEL else self.spec_draft_model


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Params):
    """The model's own defaults override these."""

    max_tokens: int | None = option(
        "-n --n-predict --max-tokens", "Longest reply; by default, the rest of the context.", unset=-1
    )
    reasoning_budget: int | None = option(
        "--reasoning-budget", "Tokens of reasoning, after which the model must answer.", unset=-1
    )
    temperature: float = option("--temp --temperature", "How freely to sample; 0 is greedy.", 0, high=1e6)
    top_k: int = option("--top-k", "Keep the k likeliest tokens; 0 keeps all.", 0, low=-1)
    top_p: float = option("--top-p", "Keep the likeliest tokens up to this mass.", 1, high=1)
    min_p: float = option("--min-p", "Drop tokens below this share of the top probability.", 0, high=1)
    repetition_penalty: float = option(
        "--repeat-penalty --repetition-penalty", "Divides the logits of tokens seen so far.", 1, low=0.01, high=100
    )
    presence_penalty: float = option(
        "--presence-penalty", "Subtracted for a token that is in the reply.", 0, low=-100, high=100
    )
    frequency_penalty: float = option(
        "--frequency-penalty", "Subtracted for each time it is there.", 0, low=-100, high=100
    )
    logit_bias: Mapping[int, float] | None = option(
        "-l --logit-bias",
        "ID+BIAS or ID-BIAS; repeatable.",
        parse=parsers.logit_bias,
        must_be="a mapping from token ids to numbers up to 1e6 (as a flag: ID+BIAS or ID-BIAS)",
    )
    seed: int | None = option("-s --seed", "Fixes the sampled text.", high=2**64 - 1, unset=-1, parse=parsers.seed)
    stop: tuple[str | int, ...] | None = option(
        "-r --stop",
        "End the answer before this text; repeatable.",
        parse=parsers.stops,
        must_be="a non-empty string, or a list of such strings and token ids",
    )
    ignore_eos: bool = option("--ignore-eos", "Never sample an end-of-turn token.", False)
    skip_special_tokens: bool = option("--skip-special-tokens/--special", "Hide control tokens, or show them.", True)
    logprobs: int | None = option("--logprobs", "Report log-probabilities, with this many alternatives.", high=1000)


@dataclass(frozen=True, kw_only=True)
class CallParams(SpeculationParams, SamplingParams):
    kv_protect: tuple[str, ...] = option(
        "--kv-protect",
        "A piece of the prompt that is never evicted; repeatable.",
        (),
        parse=parsers.texts,
        must_be="a text that is not blank, or a list of them",
    )
    json_schema: AnswerSchema | None = option(
        "-j --json-schema",
        "The answer must fit this schema: its text, or a file.",
        parse=parsers.json_schema,
        must_be="a JSON schema (an object, or its text), or in Python a type that pydantic can describe",
    )
    regex: str | None = option(
        "--regex", "The whole answer must match this.", parse=parsers.text, must_be="a regular expression, as text"
    )
    grammar: str | None = option(
        "--grammar --grammar-file",
        "The whole answer must follow this GBNF grammar: its text, or a file.",
        parse=parsers.text,
        must_be="a grammar in GBNF, as text",
    )


@dataclass(frozen=True, kw_only=True)
class DecisionParams(Params):
    truncate: bool = option("--truncate", "Drop the end of a state that does not fit.", False)
    max_length: int | None = option(
        "--max-length", "Tokens in a prompt; by default the context, and for Clef at most 16384.", low=1
    )
    parse_special: bool = option("--parse-special", "Read control tokens in the texts as such.", False)
    rotations: int = option("--rotations", "The most orders in which options are put. Not for Clef.", 4, low=1)
    calibration: Any = option("--calibration", "A file of fitted temperatures.", parse=parsers.unchecked)


@dataclass(frozen=True, kw_only=True)
class EmbeddingParams(Params):
    truncate: bool = option("--truncate", "Drop the end of a text that does not fit.", False)
    dimensions: int | None = option("--dimensions", "Keep so many of the first numbers of a vector.", low=1)
    prompt_name: str | None = option(
        "--prompt-name", "One of the model's own prompts, such as query.", parse=parsers.text, must_be="a name"
    )


@dataclass(frozen=True, kw_only=True)
class RerankParams(Params):
    truncate: bool = option("--truncate", "Drop the end of a text that does not fit.", False)
    top_n: int | None = option("--top-n", "Give only so many of the best.", low=1)
    instruction: str | None = option(
        "--instruction", "What is looked for, for a model that can be told.", parse=parsers.text, must_be="a text"
    )


@dataclass(frozen=True, kw_only=True)
class PoolParams(Params):
    """For a command that holds several models."""

    max_memory: ByteSize | None = option(
        "--max-memory",
        "For all models together; by default, what is free at the start.",
        parse=parsers.byte_size,
        must_be="a size such as 12GiB",
    )
    keep_alive: Any = option(
        "--keep-alive",
        "How long an idle model stays, or -1 for ever; by default 30m, and for ever if it is the only one.",
        parse=parsers.seconds,
        must_be="seconds, or a time such as 10m or 1h30m",
    )
