"""Opens a model by its path, or its name on the hub or in Ollama."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from forerun.checkpoint import ollama
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.files import GGUF_MAGIC, foreign_file, open_binary
from forerun.checkpoint.folder import open_folder
from forerun.checkpoint.gguf_layout import GgufLayout
from forerun.checkpoint.gguf_model import open_gguf
from forerun.checkpoint.hub import ConfigCheck, fetch_model, gguf_models
from forerun.checkpoint.safetensors_file import files_of_model, read_safetensors, shard_names
from forerun.checkpoint.setups import find_setup
from forerun.errors import ArgumentError, ModelError

Model = TypeVar("Model")

_HUB_NAME = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?/?")


def parse_name(model: object) -> Path | tuple[str, str | None]:
    """An existing path, or a hub repository and its tag. Downloads nothing."""
    return _parse_source(source_of(model))


def source_of(model: Model) -> Model | str:
    setup = find_setup(model)
    return setup.source if setup else model


def _parse_source(model: object) -> Path | tuple[str, str | None]:
    if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
        raise ArgumentError(f"The model must be a path or a hub name, not {model!r:.80}.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown user)
    try:
        if path.exists():
            return path
    except OSError as error:
        raise ModelError(f"Cannot read {name:.200}: {error.strerror}.") from None
    if name.startswith(ollama.PREFIX):
        return ollama.find_in_ollama(name.removeprefix(ollama.PREFIX))
    match = _HUB_NAME.fullmatch(name)
    if match and not match[1].endswith((".gguf", ".safetensors")):
        return match[1], match[2]
    raise ModelError(
        f"{name} does not exist. Give a GGUF file, a model folder, a hub name such as org/repo or "
        "org/repo:Q4_K_M, ollama:NAME, or a name that `forerun list` shows."
    )


def short_name(model: str | os.PathLike[str]) -> str:
    """For responses, which should not show a path."""
    if setup := find_setup(model):
        return setup.name
    found = parse_name(model)
    if not isinstance(found, Path) or str(model).startswith(ollama.PREFIX):
        return str(model)
    return (found.name or found.resolve().name).removesuffix(".gguf")


def read_checkpoint(
    model: str | os.PathLike[str], layouts: Mapping[str, GgufLayout], check_config: ConfigCheck
) -> Checkpoint:
    """`layouts` are by GGUF architecture. `check_config` may refuse a model before its weights are fetched."""
    path, source = locate(model, check_config), str(source_of(model))
    checkpoint = replace(_open(str(model), path, layouts), setup=find_setup(model))
    if source.startswith(ollama.PREFIX) and path != Path(source):
        return replace(checkpoint, modelfile=ollama.read_modelfile(source.removeprefix(ollama.PREFIX)))
    return checkpoint


def locate(model: str | os.PathLike[str], check_config: ConfigCheck) -> Path:
    """Downloads it if it must."""
    found = parse_name(model)
    return found if isinstance(found, Path) else fetch_model(*found, check_config)


def _open(name: str, path: Path, layouts: Mapping[str, GgufLayout]) -> Checkpoint:
    if path.is_dir():
        shards, models = shard_names(path), gguf_models([file.name for file in path.glob("*.gguf")])
        if len(models) > 1 and not shards:
            raise ModelError(f"{name} holds several models. Name one of them: {', '.join(sorted(models))}.")
        if models and not shards:
            return open_gguf(name, path / models[0], layouts)
        return open_folder(name, path, shards)
    with open_binary(path) as file:
        if file.read(len(GGUF_MAGIC)) == GGUF_MAGIC:
            return open_gguf(name, path, layouts)
    if path.suffix != ".safetensors":
        raise foreign_file(path, "a GGUF or safetensors file")
    read_safetensors(path)  # a fault in the file that was named comes first
    return open_folder(name, path.parent, files_of_model(path))
