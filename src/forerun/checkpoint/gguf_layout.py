"""How one GGUF architecture departs from what most of them have in common. Each family supplies its own."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from forerun.checkpoint.gguf_keys import GgufKeys

Config: TypeAlias = dict[str, Any]  # as config.json would have it


@dataclass(frozen=True)
class GgufLayout:
    architecture: str
    model_type: str  # what a file of it is read as
    # Keys that are settings under another name, and that name. They are both read and written.
    keys: Mapping[str, str] = field(default_factory=dict)
    # Keys that all architectures have, but that differ from layer to layer in this one. They are left for `read`.
    by_layer: Collection[str] = ()
    # Takes the keys that need more than renaming, and gives settings to add to the config.
    read: Callable[[GgufKeys, Config], Config] = lambda keys, config: {}
    # A layer's modules or tensors, and our names for them. Of two names for one, we write the first.
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    # Likewise for the modules outside the layers.
    outer_names: Mapping[str, str] = field(default_factory=dict)
    # For a module with so many rows that holds several: each one's name and rows.
    fused_parts: Callable[[str, int, Config], dict[str, int]] = lambda module, rows, config: {}
    # Whether queries and keys have the two rows of a rotated pair side by side. We keep them half a head apart.
    adjacent_pairs: bool = False
    # Gives the metadata of a file that Ollama wrote as llama.cpp would have it.
    from_ollama: Callable[[dict[str, Any]], dict[str, Any]] = lambda metadata: metadata
    # Where Ollama files it under another family's architecture: that one, and a module that only this one has.
    ollama_alias: tuple[str, str] | None = None


def with_keys_renamed(metadata: Mapping[str, Any], prefix: str, names: Mapping[str, str | None]) -> dict[str, Any]:
    """A new name of None drops the key. A key that is there under its new name too keeps that value."""
    old = {prefix + name: new for name, new in names.items()}
    moved = {prefix + new: metadata[key] for key, new in old.items() if new and key in metadata}
    return moved | {key: value for key, value in metadata.items() if key not in old}


def with_splitting_rule(metadata: Mapping[str, Any], rule: str) -> dict[str, Any]:
    """Ollama names none for a tokenizer that it does not know."""
    is_named = metadata.get("tokenizer.ggml.pre") not in (None, "", "default")
    return dict(metadata) if is_named else {**metadata, "tokenizer.ggml.pre": rule}
