"""Finds a model's GGUF file and settings in the local Ollama store, which is only read."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forerun.checkpoint.files import read_json, read_model_text
from forerun.errors import ForerunWarning, ModelError

PREFIX = "ollama:"
_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
_CONFIG = "application/vnd.docker.container.image.v1+json"
_LAYER = "application/vnd.ollama.image."


@dataclass(frozen=True)
class Modelfile:
    params: Mapping[str, Any] = field(default_factory=dict)  # by Ollama's names
    system: str | None = None
    adapter: Path | None = None
    # How Ollama writes a chat: with this template, or with the code of this name. Digests of results leave them out.
    go_template: str = field(default="", compare=False)
    renderer: str = field(default="", compare=False)


def _stores() -> list[Path]:
    own = os.environ.get("OLLAMA_MODELS")
    return [Path(own)] if own else [Path.home() / ".ollama/models", *map(Path, _SERVICE_STORES)]


def _short(name: str) -> str:
    """As `ollama list` shows it."""
    return re.sub(r"^((registry\.ollama\.ai|ollama\.com)/)?(library/)?", "", name)


def _manifests() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for store in _stores():
        try:
            for path in sorted(store.glob("manifests*/*/*/*/[!.]*"), reverse=True):  # the newer layout first
                found.setdefault(_short(f"{'/'.join(path.parts[-4:-1])}:{path.name}"), path)
        except OSError:
            continue
    return found


def _digests(manifest: Path) -> dict[str, str]:
    """Of its layers and its config, by their kind."""
    content = read_json(manifest)
    layers = content.get("layers")
    parts = [*(layers if isinstance(layers, list) else []), content.get("config")]
    listed = [part for part in parts if isinstance(part, dict)]
    digests = {str(layer.get("mediaType")).removeprefix(_LAYER): str(layer.get("digest")) for layer in listed}
    return {kind: digest for kind, digest in digests.items() if re.fullmatch("sha256:[0-9a-f]{64}", digest)}


def _blob_path(manifest: Path, digest: str) -> Path:
    return manifest.parents[4] / "blobs" / digest.replace(":", "-")


def _blob(name: str, manifest: Path, digest: str) -> Path:
    blob = _blob_path(manifest, digest)
    if not blob.is_file():
        raise ModelError(f"{blob} is missing. Run `ollama pull {name}`.")
    return blob


def find_in_ollama(wanted: str) -> Path:
    name, manifest = _find_manifest(wanted)
    digests = _digests(manifest)
    if "model" not in digests:
        raise ModelError(f"{PREFIX}{name} has no GGUF file. It may be a cloud or an MLX model: pull another tag.")
    return _blob(name, manifest, digests["model"])


def read_modelfile(wanted: str) -> Modelfile:
    name, manifest = _find_manifest(wanted)
    digests = _digests(manifest)
    if "messages" in digests:
        message = f"The Modelfile of {PREFIX}{name} has MESSAGE lines, which are left out. Send them with each chat."
        warnings.warn(message, ForerunWarning, stacklevel=2)
    params = read_json(_blob(name, manifest, digests["params"])) if "params" in digests else {}
    system = read_model_text(_blob(name, manifest, digests["system"])) if "system" in digests else ""
    adapter = _blob(name, manifest, digests["adapter"]) if "adapter" in digests else None
    return Modelfile(params, system if system.strip() else None, adapter, *_chat_form(manifest, digests))


def _chat_form(manifest: Path, digests: Mapping[str, str]) -> tuple[str, str]:
    """Most models have a Jinja template too, so neither blob need be there."""
    template, config = (_blob_path(manifest, digests.get(kind, "")) for kind in ("template", _CONFIG))
    renderer = read_json(config).get("renderer") if config.is_file() else None
    return read_model_text(template) if template.is_file() else "", renderer if isinstance(renderer, str) else ""


def _find_manifest(wanted: str) -> tuple[str, Path]:
    """With the name that Ollama has for it."""
    name = _short(wanted if ":" in wanted.rpartition("/")[2] else f"{wanted}:latest")
    manifests = _manifests()
    for known, manifest in manifests.items():
        if known.lower() == name.lower():
            return known, manifest
    if manifests:
        raise ModelError(f"Ollama has no {name}. Pull it, or name one of these: {', '.join(sorted(manifests))}.")
    raise ModelError(
        f"No Ollama model can be read in {' or '.join(map(str, _stores()))}. "
        f"Run `ollama pull {name}`, or set OLLAMA_MODELS to the folder of its store."
    )


def ollama_names() -> list[str]:
    return [PREFIX + name for name in sorted(_manifests())]
