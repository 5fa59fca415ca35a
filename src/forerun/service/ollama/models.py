"""/api/tags, /api/ps, /api/show and /api/version, and the routes that would change Ollama's store."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence

from forerun import __version__
from forerun.service.errors import ApiError
from forerun.service.listing import Details, Listed
from forerun.service.ollama.reply import timestamp
from forerun.service.pool import Slot
from forerun.service.reply import Json

# Clients switch features on by the version, so it is that of the Ollama whose replies these match.
VERSION = {"version": "0.24.0", "forerun": __version__}
_SETUP = "Add a set-up to the server's models.toml"
_COMMANDS = {
    "pull": "Run `forerun pull org/repo` or `ollama pull NAME` on the server's machine",
    "delete": "Run `forerun rm NAME` on the server's machine",
    "create": _SETUP,
    "copy": _SETUP,
    "push": "Run `hf upload` or `ollama push`",
}
STORE_ROUTES = tuple(f"/api/{route}" for route in _COMMANDS)
_OLLAMA_NAMES = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
_A_CENTURY = 3e9  # Ollama too says "for ever" with a distant date


def store_refusal(path: str) -> ApiError:
    return ApiError(403, f"A request cannot download or change models. {_COMMANDS[path.rpartition('/')[2]]}.")


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.2f}M"


def _summary(model: Listed) -> Json:
    card = model.card
    return {
        "parent_model": "",
        "format": card.format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": _count(card.parameters),
        "quantization_level": card.weight_type,
    }


def _tag(model: Listed) -> Json:
    """Its digest changes with the file's size and date. One of the weights would take minutes."""
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": timestamp(model.card.modified),
        "size": model.card.nbytes,
        "digest": hashlib.sha256(repr((model.name, model.card)).encode()).hexdigest(),
        "details": _summary(model),
    }


def tags(models: Sequence[Listed]) -> Json:
    return {"models": list(map(_tag, models))}


def running(model: Listed, slot: Slot, nbytes: int) -> Json:
    idle_since = time.time() if slot.users else slot.last_used
    return _tag(model) | {
        "size": nbytes,
        "size_vram": 0,
        "expires_at": timestamp(idle_since + min(slot.keep_alive, _A_CENTURY)),
        "context_length": model.ctx_size,
        "requests": len(slot.users),
    }


def _capabilities(model: Listed, details: Details) -> list[str]:
    if model.card.kind != "chat":
        return [model.card.kind]
    has = {"completion": True, "tools": details.template, "insert": details.infills, "thinking": details.thinks}
    return [name for name, is_there in has.items() if is_there]


def _parameters(model: Listed, details: Details) -> Iterator[str]:
    for name, value in {"num_ctx": model.ctx_size, **details.sampling}.items():
        if name == "stop":
            stops = [value] if isinstance(value, str) else value
            yield from (f"{'stop':<30} {json.dumps(stop)}" for stop in stops if isinstance(stop, str))
        elif type(value) in (int, float):
            yield f"{_OLLAMA_NAMES.get(name, name):<30} {value}"


def show(model: Listed, details: Details) -> Json:
    architecture = details.metadata.get("general.architecture", model.card.family)
    sizes = {**details.sizes, "context_length": model.ctx_size}
    info = {"general.architecture": architecture, "general.parameter_count": model.card.parameters}
    info |= {key: value for key, value in details.metadata.items() if not key.startswith("tokenizer.chat_template")}
    parameters = list(_parameters(model, details))
    shown = {
        "modelfile": "\n".join([f"FROM {model.name}", *(f"PARAMETER {line}" for line in parameters)]),
        "parameters": "\n".join(parameters),
        # Continue fills in the middle only if the template has this word of Go's.
        "template": details.template + ("{# .Suffix #}" if details.infills else ""),
        "details": _summary(model),
        "model_info": info | {f"{architecture}.{key}": value for key, value in sizes.items()},
        "tensors": [{"name": name, "type": kind, "shape": shape[::-1]} for name, kind, shape in details.tensors],
        "capabilities": _capabilities(model, details),
        "modified_at": timestamp(model.card.modified),
    }
    return shown | ({"system": details.system} if details.system else {})
