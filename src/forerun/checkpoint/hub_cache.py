"""Lists the models in the Hugging Face cache, and removes them through its library."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from forerun.checkpoint.gguf_file import part_names
from forerun.checkpoint.hub import cached_model, cached_tags
from forerun.errors import ArgumentError, ForerunError

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo, DeleteCacheStrategy, HFCacheInfo

_FOLDER_START = "models--"


def _scan() -> "HFCacheInfo | None":
    from huggingface_hub import errors, scan_cache_dir

    try:
        return scan_cache_dir()
    except errors.CacheNotFound:
        return None


def _repo_folders() -> dict[str, Path]:
    """The library's scan reads every data set too, leaves out a damaged repository, and fails at an unreadable one."""
    from huggingface_hub import constants

    folders = sorted(Path(constants.HF_HUB_CACHE).glob(f"{_FOLDER_START}*"))
    return {folder.name.removeprefix(_FOLDER_START).replace("--", "/"): folder for folder in folders}


def cached_names() -> list[str]:
    names: list[str] = []
    for repo in _repo_folders():
        with contextlib.suppress(ForerunError, OSError):  # a damaged one must not hide the others
            names += [repo if tag is None else f"{repo}:{tag}" for tag in cached_tags(repo)]
    return names


def plan_removal(repo: str, tag: str | None) -> "DeleteCacheStrategy":
    """Of all that the repository has in the cache or, with a tag, of that model's files in every revision."""
    cache = _scan()
    found = [each for each in cache.repos if (each.repo_type, each.repo_id) == ("model", repo)] if cache else []
    if cache and found and found[0].revisions:
        return _removal_of_model(cache, found[0], tag) if tag else _removal_of_repository(cache, found[0])
    if folder := _repo_folders().get(repo):
        raise ArgumentError(f"The cache's copy of {repo} is incomplete or damaged. Delete its folder, {folder}.")
    raise _not_cached(f"{repo}:{tag}" if tag else repo)


def _not_cached(name: str) -> ArgumentError:
    return ArgumentError(f"{name} is not in the cache. `forerun list` shows what is.")


def _removal_of_repository(cache: "HFCacheInfo", repo: "CachedRepoInfo") -> "DeleteCacheStrategy":
    # A copy of a repository has the same commits, so the library must not see the others.
    plan = replace(cache, repos=frozenset([repo])).delete_revisions(*(each.commit_hash for each in repo.revisions))
    unfinished = sum(file.size_on_disk for file in cache.incomplete_files if repo.repo_path in file.file_path.parents)
    return replace(plan, expected_freed_size=plan.expected_freed_size + unfinished)


def _removal_of_model(cache: "HFCacheInfo", repo: "CachedRepoInfo", tag: str) -> "DeleteCacheStrategy":
    if not (path := cached_model(repo.repo_id, tag, any_gguf=True)):
        raise _not_cached(f"{repo.repo_id}:{tag}")
    commit = next(each.commit_hash for each in repo.revisions if each.commit_hash in path.parts)
    names = part_names("/".join(path.parts[path.parts.index(commit) + 1 :]))
    paths = {each.snapshot_path / name for each in repo.revisions for name in names}
    return cache.delete_files(*(file for each in repo.revisions for file in each.files if file.file_path in paths))
