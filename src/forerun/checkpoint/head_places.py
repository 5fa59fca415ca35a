"""Where the draft heads of a model lie: beside it, in its hub repository, or in the user's folder of heads."""

import os
from collections.abc import Callable
from pathlib import Path

from forerun.checkpoint import ollama
from forerun.checkpoint.gguf_file import part_names
from forerun.checkpoint.head_names import HeadName, heads_for, models_among, without_quantisation
from forerun.checkpoint.hub import cached_model, fetch_chosen, snapshots
from forerun.checkpoint.source import parse_name, source_of

Wanted = Callable[[HeadName], bool]


def heads_folder() -> Path:
    """For the heads of models in the hub's cache or Ollama's store, which are not ours to write to."""
    if named := os.environ.get("FORERUN_HEADS_DIR"):
        return Path(named)
    import platformdirs  # slow to import, and a local model never needs it

    return platformdirs.user_data_path("forerun", False) / "heads"


def _name_in_store(model: str) -> str | None:
    """None for a model that the user keeps."""
    source, found = str(source_of(model)), parse_name(model)
    if not isinstance(found, Path):
        return found[0].rpartition("/")[2].removesuffix("-GGUF")
    if source.startswith(ollama.PREFIX) and found != Path(source):
        return source.removeprefix(ollama.PREFIX).rpartition("/")[2].removesuffix(":latest").replace(":", "-")
    return None


def _heads_in(folder: Path, name: str, *, nameless: bool = True) -> list[tuple[HeadName, Path]]:
    """It opens only the subfolders that are named like heads, since this may be a home folder."""
    try:
        files = sorted(os.listdir(folder))  # noqa: PTH208 (only names are needed)
        for head in heads_for(name, files.copy(), nameless=nameless):
            if (folder / head.name).is_dir():
                files += [f"{head.name}/{inner.name}" for inner in (folder / head.name).iterdir()]
    except OSError:
        return []
    return [(head, folder / head.name) for head in heads_for(name, models_among(files), nameless=nameless)]


def _own_name(path: Path) -> str:
    return Path(os.path.abspath(path)).name  # noqa: PTH100 (a link keeps its name)


def heads_at_hand(model: str, path: Path) -> list[tuple[HeadName, Path]]:
    """The best first. `path` is that of the model's file or folder. It downloads nothing."""
    found, stored_as = parse_name(model), _name_in_store(model)
    heads = _heads_in(heads_folder(), stored_as, nameless=False) if stored_as else []
    if isinstance(found, Path):
        if stored_as:
            return heads
        is_folder, parent = path.is_dir(), Path(os.path.abspath(path)).parent  # noqa: PTH100
        inside = _heads_in(path, _own_name(path)) if is_folder else []
        return inside + _heads_in(parent, _own_name(path), nameless=not is_folder)
    repo = found[0]
    for folder in snapshots(repo):
        heads += _heads_in(folder, _name_in_repo(repo, path))
    if assistant := cached_model(f"{repo}-assistant", None):  # as its maker publishes it
        heads.append((HeadName(assistant.name, "assistant", []), assistant))
    return heads


def _name_in_repo(repo: str, path: Path) -> str:
    return repo if path.is_dir() else path.name


def fetch_head(model: str, path: Path, is_wanted: Wanted) -> None:
    """The best one in a hub model's repository, if it has any."""
    if isinstance(found := parse_name(model), Path):
        return

    def choose(files: list[str]) -> list[str]:
        best = next(filter(is_wanted, heads_for(_name_in_repo(found[0], path), models_among(files))), None)
        if best is None:
            return []
        if best.name.endswith(".gguf"):
            return part_names(best.name)[::-1]
        own = [name for name in files if name.startswith(f"{best.name}/") and name.endswith((".json", ".safetensors"))]
        return sorted(own, key=lambda name: name.endswith("/config.json"))  # a folder that has it is whole

    fetch_chosen(found[0], choose)


def is_to_download(model: str | os.PathLike[str]) -> bool:
    found = parse_name(model)
    return not isinstance(found, Path) and not cached_model(*found)


def new_head_path(model: str, path: Path, kind: str) -> Path:
    """Where heads_at_hand() will find it, for every quantisation of the model."""
    if stored_as := _name_in_store(model):
        return heads_folder() / f"{kind}-{without_quantisation(stored_as)}.gguf"
    name = f"{kind}-{without_quantisation(_own_name(path))}".removesuffix("-")
    return (path if path.is_dir() else path.parent) / f"{name}.gguf"
