"""Which files and folders are draft heads, and for which model, going by their names alone."""

import os
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from forerun.checkpoint.gguf_file import part_names

QUANTISATION = re.compile(r"(?<![a-z0-9])(?:[it]?q\d\w*|b?f16|f32|mxfp4\w*)(?![a-z0-9])")
# What names say, with the spec_type that each stands for. Those that guess best come first.
_MARKS = {
    "dflash2": "draft-dflash2",
    "dspark": "draft-dspark",
    "mtp": "draft-mtp",
    "assistant": "draft-mtp",
    "dflash": "draft-dflash",
    "eagle3": "draft-eagle3",
}
_FIRST = re.compile(rf"(?P<mark>{'|'.join(_MARKS)})(?:[-_.](?P<model>.*))?")
# A whole model that has an MTP head often says so in the middle of its name.
_LATER = re.compile(rf"(?P<model>.+?)[-_.](?P<mark>{'|'.join(_MARKS).replace('mtp|', '')})(?:[-_.].*)?")
_OF_THE_HEAD = re.compile(rf"(b|block)\d+|head|draft|{'|'.join(_MARKS)}")


class HeadName(NamedTuple):
    name: str
    mark: str
    model: list[str]  # the words of the model's name, which it may leave out

    @property
    def spec_type(self) -> str:
        return _MARKS[self.mark]


def _stem(name: str) -> str:
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name.rpartition("/")[2], flags=re.IGNORECASE)


def without_quantisation(name: str) -> str:
    stem = _stem(name)
    found = QUANTISATION.search(stem.lower())
    return re.sub(r"[-_.]*(UD[-_.])?$", "", stem[: found.start()], count=1) if found else stem


def _words(name: str) -> list[str]:
    words = re.findall(r"[^\W_]+", without_quantisation(name).lower())
    return [word for word in words if not _OF_THE_HEAD.fullmatch(word)]


def is_head_name(name: str) -> bool:
    """Other families have fine-tunes whose names end in "assistant"."""
    head = _parse(name)
    return head is not None and (head.mark != "assistant" or bool(re.search(r"gemma|(^|/)assistant", name.lower())))


def _parse(name: str) -> HeadName | None:
    folder, stem = name.lower().rpartition("/")[0].rpartition("/")[2], _stem(name).lower()
    if match := _FIRST.fullmatch(stem) or _LATER.fullmatch(stem):
        return HeadName(name, match["mark"], _words(match["model"] or ""))
    return HeadName(name, folder, _words(name)) if folder in _MARKS else None


def heads_for(model: str, names: Iterable[str], *, nameless: bool = True) -> list[HeadName]:
    """The best first. With `nameless`, one that names no model counts too."""
    words = _words(model)

    def is_for_model(head: HeadName) -> bool:
        """A head with more words than the model is for a fine-tune of it."""
        if not (words and head.model):
            return nameless
        return words[: len(head.model)] == head.model

    def rank(head: HeadName) -> tuple[bool, int, int, bool, str]:
        own = _stem(head.name).lower().removeprefix(f"{head.mark}-")
        likeness = len(os.path.commonprefix([own, _stem(model).lower()]))  # noqa: RUF071 (no paths)
        return head.model != words, list(_MARKS).index(head.mark), -likeness, "q8_0" not in own, head.name

    heads = (head for name in names if _stem(name) != _stem(model) and (head := _parse(name)))
    return sorted(filter(is_for_model, heads), key=rank)


def models_among(files: Collection[str]) -> set[str]:
    """The first part of each GGUF file, and each subfolder that has a config."""
    folders = {name.removesuffix("/config.json") for name in files if name.endswith("/config.json")}
    return folders | {part_names(name)[0] for name in files if name.endswith(".gguf")}
