"""The models on this machine: set-ups, the Hugging Face cache and Ollama's store. Only their headers are read."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forerun.checkpoint.hub import cached_model, fetch_adapter
from forerun.checkpoint.hub_cache import cached_names
from forerun.checkpoint.ollama import ollama_names
from forerun.checkpoint.setups import read_setups
from forerun.checkpoint.source import locate, parse_name
from forerun.errors import ForerunError, ModelError
from forerun.files import identity_of
from forerun.loading.finding import download_head
from forerun.models.draft_heads import head_kind
from forerun.models.families import check_config, config_of
from forerun.models.opening import open_checkpoint
from forerun.options.params import ModelParams

_FILE_TYPES = {14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L"}


@dataclass(frozen=True)
class Card:
    """What a list says of a model."""

    kind: Literal["chat", "embedding", "reranking"]
    family: str
    format: Literal["gguf", "safetensors"]
    weight_type: str
    parameters: int
    nbytes: int
    context: int  # the longest that it can have
    modified: float


@functools.lru_cache(1024)
def _read_card(path: Path, identity: object) -> Card:
    checkpoint = open_checkpoint(path)
    if checkpoint.is_only_a_head or head_kind(checkpoint):
        raise ModelError(f"{path} holds only a draft head.")
    config = config_of(checkpoint)
    tensors, pipeline, metadata = checkpoint.tensors.values(), checkpoint.pipeline, checkpoint.gguf_metadata
    types = Counter(tensor.type.name for tensor in tensors if len(tensor.shape) > 1)
    file_type = (metadata or {}).get("general.file_type")
    context = config.max_position_embeddings
    pools = pipeline is not None and not pipeline.generates
    return Card(
        kind="chat" if not (pipeline and pools) else "reranking" if pipeline.ranks else "embedding",
        family=config.model_type,
        format="safetensors" if metadata is None else "gguf",
        weight_type=(type(file_type) is int and _FILE_TYPES.get(file_type))
        or max(types, key=types.__getitem__, default=""),
        parameters=sum(math.prod(tensor.shape) for tensor in tensors),
        nbytes=sum(tensor.nbytes for tensor in tensors),
        context=min(context, pipeline.settings.max_seq_length or context) if pipeline and pools else context,
        modified=path.stat().st_mtime,
    )


def card_of(model: str) -> Card | None:
    """None if it is not downloaded, or is no model that Forerun runs."""
    try:
        found = parse_name(model)
        path = found if isinstance(found, Path) else cached_model(*found, any_gguf=True)
        return _read_card(path, identity_of(path)) if path else None
    except (ForerunError, OSError):
        return None


def local_models() -> dict[str, Card | None]:
    """Only a set-up may lack a card."""
    stored = {name: card for name in (*cached_names(), *ollama_names()) if (card := card_of(name))}
    return {setup.name: card_of(setup.name) for setup in read_setups()} | stored


def pull(model: str, params: ModelParams) -> Path:
    """Downloads all that loading it will need."""
    path = locate(model, check_config)
    if params.draft_model:
        locate(params.draft_model, check_config)
    elif params.spec_draft_model is None:
        download_head(model, path, params)
    if params.lora and not isinstance(adapter := parse_name(params.lora), Path):
        fetch_adapter(*adapter)
    return path
