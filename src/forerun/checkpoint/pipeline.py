"""How an embedding or reranking model makes one result of its tokens' states, as its files describe that."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import msgspec

from forerun.checkpoint.files import read_json, read_model_text
from forerun.checkpoint.safetensors_file import read_safetensors
from forerun.checkpoint.tensor import Tensor
from forerun.errors import ModelError

Pooling: TypeAlias = Literal["mean", "cls", "lasttoken", "max", "mean_sqrt_len_tokens"]

MODULES_FILE = "modules.json"
SETTINGS_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
GGUF_KEYS = ("pooling_type", "classifier.output_labels", "normalize_embeddings")
_GGUF_POOLING: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "lasttoken"}
_GGUF_RANKS = 4
_OWN_KEY = "forerun.pipeline.v1"  # what GGUF has no keys for
_OLD_POOLING = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


class Dense(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    tanh: bool = False


class PipelineSettings(msgspec.Struct, frozen=True):
    pooling: Pooling = "mean"
    normalize: bool = False
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    include_prompt: bool = True  # whether the prompt's tokens are pooled too
    do_lower_case: bool = False
    max_seq_length: int | None = None
    sigmoid: bool = True  # of a reranker's score


@dataclass(frozen=True)
class Pipeline:
    settings: PipelineSettings = field(default_factory=PipelineSettings)
    dense: tuple[Dense, ...] = ()  # they follow the pooling
    ranks: bool = False  # whether its result is a score for a query and a document
    generates: bool = False  # whether it kept its output head, and so can write text too

    def with_settings(self, **changes: Any) -> "Pipeline":
        return replace(self, settings=msgspec.structs.replace(self.settings, **changes))


class Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def _checked(settings: object, source: object) -> PipelineSettings:
    try:
        return msgspec.convert(settings, PipelineSettings)
    except msgspec.ValidationError as error:
        raise ModelError(f"{source} has bad settings for its embeddings: {error}.") from None


def read_modules(folder: Path) -> list[Module]:
    """Those of sentence-transformers. None has a path outside the folder."""
    if not (path := folder / MODULES_FILE).exists():
        return []
    try:
        modules = msgspec.json.decode(read_model_text(path), type=list[Module])
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ModelError(f"{path} is not a list of modules: {error}.") from None
    if outside := [module.path for module in modules if Path(module.path).name != module.path or module.path == ".."]:
        raise ModelError(f"{path} names {outside[0]!r:.60}, which is not in the model's folder.")
    return modules


def _module_config(folder: Path) -> dict[str, Any]:
    if not (config := read_json(folder / "config.json")):
        raise ModelError(f"{folder / 'config.json'} is missing or empty. Copy the whole model, with its subfolders.")
    return config


def _pooling(folder: Path) -> dict[str, Any]:
    config = _module_config(folder)
    switched = [key.removeprefix("pooling_mode_") for key, on in config.items() if "_mode_" in key and on]
    modes = config.get("pooling_mode") or [_OLD_POOLING.get(mode, mode) for mode in switched] or "mean"
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    if mode not in get_args(Pooling):
        raise ModelError(f"{folder} pools by {mode!r:.80}. Forerun has one of: {', '.join(get_args(Pooling))}.")
    return {"pooling": mode, "include_prompt": config.get("include_prompt", True)}


def _dense(folder: Path) -> Dense:
    config = _module_config(folder)
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    tensors = read_safetensors(folder / "model.safetensors")
    if activation not in ("Tanh", "Identity") or config.get("use_residual") or "linear.weight" not in tensors:
        raise ModelError(f"{folder} is not a plain dense layer, with tanh or no activation. Forerun has no other.")
    return Dense(tensors["linear.weight"], tensors.get("linear.bias"), activation == "Tanh")


def folder_settings(folder: Path, config: Mapping[str, Any]) -> PipelineSettings:
    """Those that are outside the modules' own folders."""
    found = {key: value for name in SETTINGS_FILES for key, value in read_json(folder / name).items()}
    longest = read_json(folder / "tokenizer_config.json").get("model_max_length")
    if found.get("max_seq_length") is None and type(longest) is int and longest < 1 << 31:
        found["max_seq_length"] = longest
    newer = config.get("sentence_transformers")
    activations = [
        found.get("activation_fn"),
        newer.get("activation_fn") if isinstance(newer, dict) else None,
        config.get("sbert_ce_default_activation_function"),
    ]
    activation = str(next(filter(None, activations), "Sigmoid")).rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise ModelError(f"{folder} passes its scores through {activation:.60}, which Forerun lacks.")
    return _checked(found | {"sigmoid": activation == "Sigmoid"}, folder)


def pipeline_of_folder(folder: Path, config: Mapping[str, Any]) -> Pipeline | None:
    """None if it pools nothing."""
    modules = read_modules(folder)
    kinds = [module.kind for module in modules]
    if "Pooling" not in kinds:
        return None
    normalize = kinds[-1] == "Normalize"
    rest = modules[2 : len(modules) - normalize]
    if kinds[:2] != ["Transformer", "Pooling"] or any(module.kind != "Dense" for module in rest):
        raise ModelError(
            f"{folder} has the modules {', '.join(kinds):.200}. Forerun runs Transformer, Pooling, Dense and Normalize."
        )
    own = _pooling(folder / modules[1].path) | {"normalize": normalize}
    settings = _checked(msgspec.structs.asdict(folder_settings(folder, config)) | own, folder)
    return Pipeline(settings, tuple(_dense(folder / module.path) for module in rest))


def take_dense(tensors: dict[str, Tensor], module: str, *, tanh: bool = False) -> tuple[Dense, ...]:
    """Removes that layer from the tensors, if they have it."""
    if not (weight := tensors.pop(f"{module}.weight", None)):
        return ()
    matrix = weight if len(weight.shape) == 2 else weight.reshaped(1, *weight.shape)  # GGUF drops an axis of one
    return (Dense(matrix, tensors.pop(f"{module}.bias", None), tanh),)


def pipeline_of_gguf(metadata: Mapping[str, Any], tensors: dict[str, Tensor], source: Path) -> Pipeline | None:
    """Removes its layers from the tensors."""
    prefix = f"{metadata['general.architecture']}."
    code = metadata.get(f"{prefix}pooling_type", 0)
    if type(code) is not int or code not in (0, *_GGUF_POOLING, _GGUF_RANKS):
        raise ModelError(f"{source} has the pooling_type {code!r:.40}, which Forerun does not know.")
    dense = take_dense(tensors, "cls", tanh=True) + take_dense(tensors, "cls.output")
    if not (code or dense):
        return None
    for_scores = "lasttoken" if metadata.get(f"{prefix}attention.causal", True) else "cls"
    # llama.cpp's files do not say whether to normalise, and its server always does.
    settings = {
        "pooling": _GGUF_POOLING.get(code, for_scores),
        "normalize": metadata.get(f"{prefix}normalize_embeddings", True),
    }
    try:
        settings |= json.loads(metadata.get(_OWN_KEY, "{}"))
    except (TypeError, ValueError, RecursionError):
        raise ModelError(f"{source} has a damaged {_OWN_KEY}. Convert the model again.") from None
    return Pipeline(_checked(settings, source), dense, ranks=bool(dense) or code == _GGUF_RANKS)


def as_gguf(pipeline: Pipeline, architecture: str, source: str) -> tuple[dict[str, Any], list[Tensor]]:
    """Its keys and its tensors."""
    codes = {pooling: code for code, pooling in _GGUF_POOLING.items()}
    if not pipeline.ranks and (pipeline.dense or pipeline.settings.pooling not in codes):
        raise ModelError(f"{source} pools in a way that GGUF cannot say. It still runs from its folder.")
    keys: dict[str, Any] = {
        f"{architecture}.pooling_type": _GGUF_RANKS if pipeline.ranks else codes[pipeline.settings.pooling],
        _OWN_KEY: msgspec.json.encode(pipeline.settings).decode(),
    }
    tensors = []
    for weight, bias, tanh in pipeline.dense:
        module = "cls" if tanh else "cls.output"
        tensors += [
            tensor.renamed(f"{module}.{kind}") for kind, tensor in (("weight", weight), ("bias", bias)) if tensor
        ]
    if pipeline.dense:
        keys[f"{architecture}.classifier.output_labels"] = ["yes", "no"][: pipeline.dense[-1].weight.shape[0]]
    return keys, tensors
