"""The file that a batch writes its table to. It replaces no file but the very one that it wrote before."""

import codecs
import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from forerun.errors import ArgumentError
from forerun.files import replacing
from forerun.jobs.batch.records import OPENING

_STAMP_VERSION = 1


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class TableFile:
    def __init__(self, path: Path, force: bool) -> None:
        if path.exists() and not path.is_file():
            raise ArgumentError(f"{path} is not a plain file. Name one, or - for standard output.")
        self.path = path
        self.records = path.with_name(f"{path.name}.jsonl")
        self._stamp = path.with_name(f".{path.name}.forerun-stamp")  # has the digest of the table as it was written
        self._force = force

    def holds_records(self) -> bool:
        """Earlier releases wrote them to a file of any name."""
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            return file.read(256).removeprefix(codecs.BOM_UTF8).startswith(OPENING)

    def check_replaceable(self) -> None:
        if self._force or not self.path.exists() or not self.path.stat().st_size:
            return
        if not self.records.exists():  # the table is then all that is left of its answers
            raise ArgumentError(f"{self.path} exists. Name another file, or add --force to replace it.")
        if _digest(self.path) not in self._stamped():
            raise ArgumentError(
                f"{self.path} is not as `forerun batch` wrote it, so it is left alone. Move it away, or add --force "
                f"to replace it. The answers in {self.records} are kept either way."
            )

    def replace(self, write: Callable[[Path], None]) -> None:
        try:
            with replacing(self.path.resolve()) as partial:
                write(partial)
                self.check_replaceable()  # a long run leaves time to edit it
                digests = [_digest(partial)]
                if self.path.exists():
                    shutil.copymode(self.path, partial)
                    digests += {_digest(self.path)}.intersection(self._stamped())  # a stop may leave the old one
                with replacing(self._stamp) as stamp:
                    stamp.write_text(json.dumps({"version": _STAMP_VERSION, "sha256": digests}))
        except OSError as error:
            raise ArgumentError(
                f"Cannot write {self.path}: {error.strerror}. Make room, or close it in other programs. "
                "The same command then writes it from the answers that are kept."
            ) from None

    def _stamped(self) -> list[str]:
        with contextlib.suppress(OSError, ValueError):
            match json.loads(self._stamp.read_bytes()):
                case {"version": version, "sha256": list(digests)} if version == _STAMP_VERSION:
                    return digests
        return []
