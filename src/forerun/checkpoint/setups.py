"""Named set-ups: a model with its options and system prompt, in one TOML file in the user's config folder."""

import os
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.errors import ArgumentError
from forerun.options.fields import Params
from forerun.options.params import NO_DRAFT_MODEL, ModelParams, SamplingParams, SpeculationParams
from forerun.textfile import read_text

VERSION = 1
_NAME = re.compile(r"(?!ollama:)\w[\w.:-]*(?<!\.gguf)")  # unlike a path, a hub name or one of Ollama's
_STORED = re.compile(r"\w[^:]+:.+|\w.*/.*(?<!\.gguf)")  # like a hub name, or one of Ollama's
_MODELS = ("source", "spec_draft_model", "lora")  # each may be a path or a name
_PATHS = ("chat_template", "cache_dir", "lookup_cache_static", "lookup_cache_dynamic")
_QUOTING = "Put a Windows path in 'single quotes'"
_FOR_DRAFTING = ("spec_draft_model", *SpeculationParams.definitions())


@dataclass(frozen=True, kw_only=True)
class _SetupParams(ModelParams, SamplingParams):
    pass


@dataclass(frozen=True)
class Setup:
    name: str
    source: str
    system: str | None
    loading: Mapping[str, Any]
    sampling: dict[str, Any]


def setups_file() -> Path:
    import platformdirs  # slow to import, and most names cannot be a set-up's

    if named := os.environ.get("FORERUN_MODELS_FILE"):
        return Path(os.path.expanduser(named)).absolute()  # noqa: PTH111 (pathlib's raises on an unknown user)
    return platformdirs.user_config_path("forerun", False) / "models.toml"


def _tables(path: Path) -> dict[str, Any]:
    if not os.path.exists(path):  # noqa: PTH110 (pathlib's raises in a home folder that is another user's)
        return {}
    import tomllib

    text = read_text(path)
    try:
        content = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        fix = _QUOTING if "\\" in text else 'Write each line as key = "text" or key = number'
        raise ArgumentError(f"{path} is not valid TOML: {error}. {fix}.") from None
    if content and content.get("version") != VERSION:
        fix = (
            "Upgrade Forerun" if type(content.get("version")) is int else f"Start it with the line: version = {VERSION}"
        )
        raise ArgumentError(f"{path} does not have version {VERSION}. {fix}.")
    tables = content.get("models", {})
    if content.keys() - {"version", "models"} or not isinstance(tables, dict):
        raise ArgumentError(f"In {path}, each set-up must stand under a heading such as [models.NAME].")
    return tables


def _beside(folder: Path, key: str, value: object, setups: Container[str]) -> object:
    """A relative path starts at the file's own folder."""
    if not isinstance(value, str) or key not in (*_MODELS, *_PATHS):
        return value
    if (key, value) == ("spec_draft_model", NO_DRAFT_MODEL):
        return value
    path = folder / os.path.expanduser(value)  # noqa: PTH111 (pathlib's raises on an unknown user)
    is_a_name = key in _MODELS and (_STORED.fullmatch(value) or value in setups)
    return value if is_a_name and not os.path.exists(path) else str(path)  # noqa: PTH110 (likewise, if long)


def _setup(name: str, tables: Mapping[str, Any], path: Path) -> Setup:
    table = tables[name]
    where = f"The set-up {name:.100} in {path}"
    if not _NAME.fullmatch(name):
        raise ArgumentError(f"{where} needs another name, of letters, digits and any of _ . : -")
    if not isinstance(table, dict) or not isinstance(table.get("source"), str) or not table["source"]:
        raise ArgumentError(f'{where} needs a line such as source = "org/repo". Put a name with a dot in quotes.')
    for key in (*_MODELS, *_PATHS):
        if re.search("[\b\t\n\f\r]", str(table.get(key))):  # TOML reads the \t of "C:\temp" as a tab
            raise ArgumentError(f"{where} has an escape such as \\t or \\n in its {key}. {_QUOTING}.")
    options = {key: _beside(path.parent, key, value, tables) for key, value in table.items()}
    source, system = str(options.pop("source")), options.pop("system", None)
    if source in tables:
        raise ArgumentError(f"{where} has a set-up as its source. Name that one's own source instead.")
    if not isinstance(system, str | None):
        raise ArgumentError(f"{where} must have a text as its system.")
    try:
        _SetupParams.of(options)
    except ArgumentError as error:
        raise ArgumentError(f"{where} is wrong: {error}") from None

    def of(group: type[Params]) -> dict[str, Any]:
        return {key: value for key, value in options.items() if key in group.definitions()}

    return Setup(name, source, system, of(ModelParams), of(SamplingParams))


def read_setups() -> list[Setup]:
    path = setups_file()
    tables = _tables(path)
    return [_setup(name, tables, path) for name in tables]


def find_setup(model: object) -> Setup | None:
    """It goes before a file or folder of the same name, which ./ reaches."""
    if not isinstance(model, str) or not _NAME.fullmatch(model):
        return None
    path = setups_file()
    tables = _tables(path)
    return _setup(model, tables, path) if model in tables else None


def with_setup(model: object, options: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the options for loading that the model's set-up has, and that are not given."""
    setup = find_setup(model)
    overruled = _FOR_DRAFTING if options.get("spec_type") in ("none", ["none"]) else ()
    own = setup.loading.items() if setup else ()
    return {**options, **{key: value for key, value in own if options.get(key) is None and key not in overruled}}
