"""An embedding table that stays in the model's file."""

from collections.abc import Sequence

import numpy as np

from forerun.backends.ops import Segment
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import Floats
from forerun.errors import ModelError


class FileTable:
    def __init__(self, table: Tensor) -> None:
        self._table = table
        self._path = table.path.absolute()
        self._as_loaded = self._file_state()

    def rows(self, segments: Sequence[Segment]) -> Floats:
        """One for each of their tokens."""
        tokens, places = np.unique([token for segment in segments for token in segment.tokens], return_inverse=True)
        if self._file_state() != self._as_loaded:
            raise ModelError(f"{self._path} has changed or moved, and the model reads it as it runs. Load it again.")
        return np.concatenate([self._table.floats(range(token, token + 1)) for token in tokens.tolist()])[places]

    def _file_state(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns
