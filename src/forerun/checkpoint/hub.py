"""Fetches models from the Hugging Face hub into its usual cache, and reuses them without a network."""

import contextlib
import errno
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from forerun.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_as_model, read_json
from forerun.checkpoint.folder import read_config
from forerun.checkpoint.gguf_file import part_names
from forerun.checkpoint.head_names import QUANTISATION, is_head_name
from forerun.checkpoint.pipeline import MODULES_FILE, SETTINGS_FILES, read_modules
from forerun.checkpoint.rotation import MANIFEST_NAME
from forerun.checkpoint.safetensors_file import INDEX_NAME, JOINT_HEAD_FILES, head_file_name, shard_names
from forerun.errors import ForerunWarning, ModelError

_Found = TypeVar("_Found")
ConfigCheck: TypeAlias = Callable[[dict[str, Any], str], None]  # takes a config and the name of its model

_DEFAULT_TAG = "Q4_K_M"
_DRAFTERS = "(dflash2?|eagle3|dspark)"
_NO_MODEL = re.compile(rf"mmproj|(^|/)imatrix[^/]*$|\.imatrix\.gguf$|(^|/)(mtp|{_DRAFTERS})[-/]", re.IGNORECASE)
_TAG_START = r"(^|[-./]|(?<!q\d)(?<!_k)_)"  # not in the middle of Q4_K_M
# By name, since the hub client's HTTP library depends on its version.
_OFFLINE_ERRORS = {"OfflineModeIsEnabled", "ConnectError", "ConnectTimeout", "ConnectionError"}
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_CONFIG_FILES = ("config.json", MANIFEST_NAME)
_HEAD_SETTINGS = {"draft_vocab_size", "dflash_config", "target_layer_ids", "aux_hidden_state_layer_ids"}
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer.json",
    INDEX_NAME,
    MODULES_FILE,
    *SETTINGS_FILES,
)
_may_download = ContextVar("may_download", default=True)


@contextlib.contextmanager
def cache_only() -> Iterator[None]:
    """In this block, this thread never asks the hub."""
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


def gguf_models(files: list[str]) -> list[str]:
    """The first part of each, without the vision, draft and calibration files that sit beside models."""
    models = [name for name in files if name.endswith(".gguf") and not _NO_MODEL.search(name)]
    # A drafter's own repository has nothing else.
    models = [name for name in models if not is_head_name(name)] or models
    return sorted({part_names(name)[0] for name in models}, key=lambda name: (len(name), name))


def _tagged(files: list[str], tag: str, *, anywhere: bool = True) -> str | None:
    # A draft head is never chosen for the user, but can be named in full.
    named = [name for name in files if tag.endswith(".gguf") and f"/{name}".endswith(f"/{tag}")]
    ending = re.compile(rf"{_TAG_START}{re.escape(tag)}((-\d{{5}}-of-\d{{5}})?\.gguf)?$", re.IGNORECASE)
    found = [name for name in gguf_models(files) + named if ending.search(name)]
    if anywhere:  # an earlier one in a name is what the file was made from
        found += [name for name in gguf_models(files) if QUANTISATION.findall(name.lower())[-1:] == [tag.lower()]]
    return next(iter(found), None)


def choose_gguf(files: list[str], tag: str | None, source: str) -> str:
    models = gguf_models(files)
    if chosen := _tagged(files, tag or _DEFAULT_TAG) or (tag is None and len(models) == 1 and models[0]):
        return chosen
    if not models and (others := sorted(name for name in files if name.endswith(".gguf"))):
        raise ModelError(f"{source} has no GGUF model, to judge by names. Give one in full: {', '.join(others)}.")
    if not models:
        raise ModelError(f"{source} has no GGUF model" + (f", so drop ':{tag}'." if tag else " and no safetensors."))
    raise ModelError(f"{source} has no {tag or _DEFAULT_TAG} file. Name one of these: {', '.join(sorted(models))}.")


def snapshots(repo: str) -> list[Path]:
    """The current revision's folder first; files fetched under an earlier one are only in that one's."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    try:
        current = (root / "refs/main").read_text().strip()
        folders = list((root / "snapshots").iterdir())
        return sorted(folders, key=lambda folder: (folder.name != current, -folder.stat().st_mtime))
    except OSError:
        return []


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _is_draft_head(folder: Path) -> bool:
    config = read_json(folder / "config.json")
    return bool(config.keys() & _HEAD_SETTINGS) or str(config.get("model_type")).endswith(("_mtp", "_assistant"))


def _receipt(folder: Path) -> Path:
    """An empty file, which says that a snapshot has all the small files that its revision has."""
    return folder.parents[1] / ".forerun-complete-v1" / folder.name


def _module_files(folder: Path) -> tuple[str, ...]:
    """Those that a sentence-transformers model keeps in subfolders."""
    names = {"Pooling": ["config.json"], "Dense": ["config.json", "model.safetensors"]}
    return tuple(f"{module.path}/{name}" for module in read_modules(folder) for name in names.get(module.kind, ()))


def _lacking(folder: Path) -> list[str]:
    """Small files that another program may have left on the hub. Replies would be wrong without them."""
    if _receipt(folder).exists() or _is_draft_head(folder):
        return []
    if (folder / MODULES_FILE).exists():
        return [name for name in _module_files(folder) if not (folder / name).exists()]
    if "ForSequenceClassification" in str(read_json(folder / "config.json").get("architectures")):
        return []
    lacking = [name for name in ("generation_config.json", "tokenizer_config.json") if not (folder / name).exists()]
    has_template = any(folder.glob("chat_template.*")) or read_json(folder / "tokenizer_config.json").get(
        "chat_template"
    )
    return lacking if has_template else [*lacking, "chat template"]


def _whole_model(folder: Path, tag: str | None, any_gguf: bool) -> Path | None:
    files = _files_in(folder)
    if sum(name in files for name in JOINT_HEAD_FILES) == 1:
        return None
    # Another program may have fetched the weights without the tokenizer. A draft head has none.
    if tag is None and "config.json" in files and ("tokenizer.json" in files or _is_draft_head(folder)):
        # Without an index, any weights that came before a download was cut off would count as all of them.
        has_weights = {"model.safetensors", INDEX_NAME} & set(files) or _is_draft_head(folder)
        if has_weights and (shards := shard_names(folder)) and set(shards) <= set(files):
            return folder
    models = gguf_models(files) if any_gguf and tag is None else []
    name = _tagged(files, tag or _DEFAULT_TAG, anywhere=any_gguf) or (models[0] if len(models) == 1 else None)
    return folder / name if name and set(part_names(name)) <= set(files) else None


def cached_model(repo: str, tag: str | None, *, any_gguf: bool = False) -> Path | None:
    """The model, if an earlier download left all of its weights."""
    return next((path for folder in snapshots(repo) if (path := _whole_model(folder, tag, any_gguf))), None)


def cached_tags(repo: str) -> list[str | None]:
    """For each whole model of it in the cache, the shortest tag that names it. A folder's is None."""
    folder = cached_model(repo, None)
    tags: list[str | None] = [None] if folder and folder.is_dir() else []
    for name in gguf_models([name for snapshot in snapshots(repo) for name in _files_in(snapshot)]):
        if path := cached_model(repo, name):
            short = [tag.upper() for tag in QUANTISATION.findall(name.lower())[-1:]]
            tags.append(next((tag for tag in short if cached_model(repo, tag) == path), name))
    return tags


def _download(repo: str, tag: str | None, check_config: ConfigCheck | None, commit: str | None = None) -> Path:
    """With no commit, the first file sets it: if the repository changed meanwhile, the rest would go elsewhere."""
    from huggingface_hub import hf_hub_download, list_repo_files

    def fetch(names: list[str]) -> list[Path]:
        nonlocal commit
        paths = []
        for name in names:
            paths.append(Path(hf_hub_download(repo, name, revision=commit)))
            commit = paths[-1].parents[name.count("/")].name
        return paths

    def fetch_any(names: tuple[str, ...]) -> list[Path]:
        return fetch([name for name in names if name in files])

    files = list_repo_files(repo, revision=commit)
    if tag is None and ADAPTER_CONFIG in files and not {"model.safetensors", INDEX_NAME} & set(files):
        raise adapter_as_model(repo)
    if tag is not None or "config.json" not in files or not {"model.safetensors", INDEX_NAME} & set(files):
        chosen = choose_gguf(files, tag, repo)
        fetch_any(JOINT_HEAD_FILES)
        return fetch(part_names(chosen))[0]

    folder = fetch_any(_CONFIG_FILES)[0].parent
    config = read_config(repo, folder)
    if check_config and not _is_draft_head(folder):
        check_config(config, repo)
    # Weights come last, so that a folder which has them has everything.
    fetch_any(_SMALL_FILES + JOINT_HEAD_FILES)
    fetch_any(_module_files(folder))
    with contextlib.suppress(OSError):  # without it, the hub is only asked again
        _receipt(folder).parent.mkdir(exist_ok=True)
        _receipt(folder).touch()
    fetch([name for name in files if name == head_file_name(config, files)])
    fetch(shard_names(folder, files))
    return folder


def _completed(repo: str, folder: Path) -> Path:
    """Many models have no such files, so one that cannot be checked still runs."""
    if lacking := _lacking(folder):
        try:
            return _asking(repo, lambda: _download(repo, None, None, commit=folder.name))
        except ModelError:
            warnings.warn(
                f"The cached copy of {repo} has no {' and no '.join(lacking)}, and the hub cannot be asked for more. "
                f"If the model has such files, run `hf download {repo}` when you are online.",
                ForerunWarning,
                stacklevel=2,
            )
    return folder


def fetch_model(repo: str, tag: str | None, check_config: ConfigCheck | None = None) -> Path:
    if cached := cached_model(repo, tag):
        return _completed(repo, cached) if cached.is_dir() else cached
    return _asking(repo, lambda: _download(repo, tag, check_config), lambda: cached_model(repo, tag, any_gguf=True))


def fetch_chosen(repo: str, choose: Callable[[list[str]], list[str]]) -> None:
    """Downloads those that it chooses from the repository's files, in their order."""
    from huggingface_hub import hf_hub_download, list_repo_files

    def fetch() -> None:
        for name in choose(list_repo_files(repo)):
            hf_hub_download(repo, name)

    _asking(f"The draft head of {repo}", fetch)


def fetch_adapter(repo: str, tag: str | None) -> Path:
    """A folder as PEFT saves it or, with a tag, a GGUF file."""
    if tag is not None:
        return fetch_model(repo, tag)
    names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    for folder in snapshots(repo):
        if all((folder / name).exists() for name in names):
            return folder
    from huggingface_hub import snapshot_download

    return Path(_asking(repo, lambda: snapshot_download(repo, allow_patterns=names)))


def _disk_error(error: Exception) -> int | None:
    quoted = re.search(r"\(os error (\d+)\)", str(error))  # as the client's Rust part reports one
    number = int(quoted[1]) if quoted else getattr(error, "errno", None)
    return number if number in _DISK_ERRORS else None


def _asking(repo: str, ask: Callable[[], _Found], fall_back: Callable[[], _Found | None] = lambda: None) -> _Found:
    """Says what went wrong with the hub, and what to do."""
    from huggingface_hub import errors

    if not _may_download.get():
        if found := fall_back():
            return found
        raise ModelError(f"{repo} is not downloaded. Run `forerun pull` for it.")
    try:
        return ask()
    except errors.GatedRepoError:
        raise ModelError(f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            f"{repo} is neither a local path nor a model on the hub. Check the name; "
            "for a private model, run `hf auth login`."
        ) from None
    except ModelError:
        raise
    except Exception as error:  # which HTTP library raises here depends on the hub client's version
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        if number := _disk_error(error):
            raise ModelError(
                f"Cannot save {repo}: {os.strerror(number)}. Make room, or set HF_HOME to another folder."
            ) from None
        if found := fall_back():
            warnings.warn(f"The hub failed ({reason:.100}), so {found} is used.", ForerunWarning, stacklevel=2)
            return found
        if _OFFLINE_ERRORS & {kind.__name__ for cause in (error, error.__cause__) for kind in type(cause).__mro__}:
            raise ModelError(
                f"{repo} is neither a local path nor in the cache, and you are offline. "
                "Check the connection, and that HF_HUB_OFFLINE is not set."
            ) from None
        raise ModelError(
            f"{repo} is not a local path, and could not be downloaded: {reason}. Check the name and the connection."
        ) from None
