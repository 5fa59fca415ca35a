"""The folder that holds an unfinished head, so that the same command goes on from where it was interrupted."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from forerun.errors import ArgumentError
from forerun.files import PARTIAL_NAME, replacing

_VERSION = 1


class Workspace:
    def __init__(self, out: Path) -> None:
        self.folder = out.with_name(f"{out.name}.work")
        self.texts, self.state = self.folder / "texts.bin", self.folder / "state.npz"
        self.embedding = self.folder / "embedding.npy"
        self._identity, self._lock = self.folder / "run.json", self.folder / "lock"

    @contextlib.contextmanager
    def claimed(self, identity: Mapping[str, str]) -> Iterator[None]:
        """If the work ends well, our files are removed."""
        self.folder.mkdir(exist_ok=True)
        try:
            lock = filelock.FileLock(self._lock).acquire(blocking=False)
        except filelock.Timeout:
            raise ArgumentError(f"Another train-head is working in {self.folder}. Name another file.") from None
        with lock:
            self._check(json.dumps({"version": _VERSION, **identity}).encode())
            for path in self.folder.iterdir():
                if re.fullmatch(PARTIAL_NAME, path.name):
                    path.unlink()
            yield
            for path in (self.state, self.embedding, self.texts, self._identity):
                path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._lock.unlink(missing_ok=True)
            self.folder.rmdir()

    def _check(self, identity: bytes) -> None:
        if not any(path.exists() for path in (self._identity, self.texts, self.state)):
            with replacing(self._identity) as partial:
                partial.write_bytes(identity)
        elif not self._identity.exists() or self._identity.read_bytes() != identity:
            raise ArgumentError(
                f"{self.folder} holds unfinished work on a head of another kind or for another model. "
                "Finish that, delete the folder, or name another file."
            )
