"""Lists and removes the models in the Hugging Face cache, through that library."""

from dataclasses import replace
from typing import TYPE_CHECKING

from forerun.checkpoint.gguf_file import part_names
from forerun.checkpoint.hub import cached_model, cached_tags
from forerun.errors import ArgumentError

if TYPE_CHECKING:
    from huggingface_hub import DeleteCacheStrategy, HFCacheInfo


def _scan() -> "HFCacheInfo | None":
    from huggingface_hub import errors, scan_cache_dir

    try:
        return scan_cache_dir()
    except errors.CacheNotFound:
        return None


def cached_names() -> list[str]:
    cache = _scan()
    repos = sorted(repo.repo_id for repo in cache.repos if repo.repo_type == "model") if cache else []
    return [repo if tag is None else f"{repo}:{tag}" for repo in repos for tag in cached_tags(repo)]


def plan_removal(repo: str, tag: str | None) -> "DeleteCacheStrategy":
    """Of all that the repository has in the cache or, with a tag, of that model's files in every revision."""
    cache = _scan()
    found = [each for each in cache.repos if (each.repo_type, each.repo_id) == ("model", repo)] if cache else []
    path = cached_model(repo, tag, any_gguf=True) if tag else None
    if not (cache and found) or (tag and not path):
        raise ArgumentError(f"{repo}{f':{tag}' if tag else ''} is not in the cache. `forerun list` shows what is.")
    revisions = found[0].revisions
    if path is None:
        # A copy of a repository has the same commits, so the library must not see the others.
        return replace(cache, repos=frozenset(found)).delete_revisions(*(each.commit_hash for each in revisions))
    snapshot = next(each.snapshot_path for each in revisions if each.commit_hash in path.parts)
    names = part_names("/".join(path.parts[path.parts.index(snapshot.name) + 1 :]))
    paths = {each.snapshot_path / name for each in revisions for name in names}
    return cache.delete_files(*(file for each in revisions for file in each.files if file.file_path in paths))
