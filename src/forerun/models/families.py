"""The table of model families."""

import importlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.errors import ModelError
from forerun.models.config import DecoderConfig
from forerun.models.decoder import Decoder
from forerun.models.family import Family
from forerun.models.settings import Settings, UnsupportedFeatureError
from forerun.models.weights import Weights

# Each file has `FAMILIES`: its own record, and those of models that differ only in their names and defaults.
_FILES = (
    "llama",
    "mistral",
    "mistral3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_next",
    "deepseek_v3",
    "glm4_moe",
    "granite_hybrid",
    "granite",
    "lfm2",
    "smollm3",
    "gemma3",
    "gemma4",
    "phi3",
    "gpt_oss",
    "glm_moe_dsa",
    "longcat_flash",
    "bert",
    "nomic_bert",
)
FAMILIES: dict[str, Family] = {
    family.name: family for file in _FILES for family in importlib.import_module(f"forerun.models.{file}").FAMILIES
}


def find_family(config: Mapping[str, Any]) -> Family | None:
    name = str(config.get("model_type")).removesuffix("_text")  # as a text tower that was saved alone has it
    named = (family for family in FAMILIES.values() if name in (family.name, *family.aliases))
    return next((family for family in named if family.claims(config)), None)


def family_of(config: Mapping[str, Any], source: str) -> Family:
    if family := find_family(config):
        return family
    name = config.get("model_type")
    raise UnsupportedFeatureError(
        f"{source} has the architecture {name!r:.60}, which Forerun does not support. It runs: {', '.join(FAMILIES)}."
    )


def _parse(family: Family, config: Mapping[str, Any], source: str) -> DecoderConfig:
    settings = Settings({**config, "model_type": family.name}, source)
    return family.config.parse(settings.with_defaults(**family.defaults))


def check_config(config: Mapping[str, Any], source: str) -> None:
    """Refuses a family or a feature that Forerun lacks, with no need of the weights."""
    try:
        _parse(family_of(config, source), config, source)
    except UnsupportedFeatureError:
        raise
    except ModelError:
        return  # the tensors may yet settle it, as they do the number of layers


def config_of(checkpoint: Checkpoint) -> DecoderConfig:
    return _parse(family_of(checkpoint.config, checkpoint.name), checkpoint.config, checkpoint.name)


def for_context(checkpoint: Checkpoint, ctx_size: int | None) -> Checkpoint:
    if not ctx_size or not (family := find_family(checkpoint.config)):
        return checkpoint
    return replace(checkpoint, config={**checkpoint.config, **family.for_context(checkpoint.config, ctx_size)})


def build_network(checkpoint: Checkpoint) -> Decoder:
    """Checks the config and every tensor's name and shape, before any matrix is loaded."""
    family = family_of(checkpoint.config, checkpoint.name)
    weights = Weights(checkpoint.tensors, checkpoint.name)
    network = family.decoder(config_of(checkpoint), weights, family.layer)
    weights.refuse_leftovers()
    return network


def advised_sampling(checkpoint: Checkpoint, chat_template: str) -> Mapping[str, float]:
    candidates = family_of(checkpoint.config, checkpoint.name).advice
    return next((advice.sampling for advice in candidates if advice.fits(chat_template)), {})
