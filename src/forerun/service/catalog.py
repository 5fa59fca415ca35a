"""The models that a service offers, by name. What a client calls a model is only ever looked up here."""

import difflib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from forerun.checkpoint.source import short_name
from forerun.errors import ArgumentError
from forerun.loading.library import local_models
from forerun.options.params import ModelParams
from forerun.service.errors import ApiError
from forerun.service.fields import warn_once

_MOST_NAMES_LISTED = 100


@dataclass(frozen=True)
class Entry:
    name: str
    model: str
    params: ModelParams

    @classmethod
    def of(cls, model: str | os.PathLike[str], params: ModelParams) -> Self:
        return cls(short_name(model), os.fspath(model), params)


def _plain(name: str) -> str:
    """Ollama's clients know its models without our prefix, and add or drop its default tag."""
    return name.lower().removeprefix("ollama:").removeprefix("hf.co/").removesuffix(":latest")


class Catalog:
    """Those that a command named. `params_of` gives a model's options anew, so that its set-up may be edited."""

    def __init__(self, entries: Sequence[Entry], params_of: Callable[[str], ModelParams] | None = None) -> None:
        self._params_of = params_of
        self.entries: dict[str, Entry] = {}
        for entry in entries:
            if (other := self.entries.setdefault(entry.name, entry)) != entry:
                raise ArgumentError(
                    f"{other.model} and {entry.model} would both be called {entry.name}. "
                    "Rename a file, or give one of them a set-up."
                )

    @property
    def only(self) -> Entry | None:
        """The one model that it will ever have."""
        return next(iter(self.entries.values())) if len(self.entries) == 1 else None

    def refresh(self) -> None:
        """It may block."""

    def current(self, entry: Entry) -> Entry:
        """A load reads a set-up's source afresh, so its adapter and template must not be older ones. It may block."""
        return replace(entry, params=self._params_of(entry.model)) if self._params_of else entry

    def find(self, name: object) -> Entry:
        """It may block."""
        if entry := self._named(name):
            return entry
        self.refresh()
        entries = self.entries
        if entry := self._named(name):
            return entry
        if len(entries) == 1:
            return next(iter(entries.values()))
        known = ", ".join(list(entries)[:_MOST_NAMES_LISTED]) or "none yet: get one with `forerun pull`"
        if not (name and isinstance(name, str)):
            raise ApiError(400, f"Name one of this server's models, as model: {known}.", param="model")
        close = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name[:200], entries, n=1))
        raise ApiError(
            404, f"The model {name!r:.200} was not found.{close} There are: {known}.", "model_not_found", "model"
        )

    def _named(self, name: object) -> Entry | None:
        if not isinstance(name, str):
            return None
        entries = self.entries
        return entries.get(name) or next(
            (entry for entry in entries.values() if _plain(entry.name) == _plain(name)), None
        )


class LocalCatalog(Catalog):
    """All that `forerun list` shows, and whatever is pulled later."""

    def __init__(self, params_of: Callable[[str], ModelParams]) -> None:
        super().__init__((), params_of)
        self._scan()

    @property
    def only(self) -> None:
        return None

    def refresh(self) -> None:
        try:
            self._scan()
        except ArgumentError as error:  # the set-ups are being edited
            warn_once(f"The list of models stays as it was. {error}")

    def _scan(self) -> None:
        self.entries = {name: self.current(Entry(name, name, ModelParams())) for name in local_models()}
