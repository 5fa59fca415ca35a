"""One model of a catalog on its way into memory, and out of it."""

import contextlib
import gc
import logging
import re
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from forerun.checkpoint.hub import cache_only
from forerun.errors import ForerunError, NotEnoughMemoryError
from forerun.service.catalog import Entry
from forerun.service.errors import ApiError
from forerun.service.queue import RequestQueue
from forerun.service.served import ServedModel

_FOLDERS = re.compile(r"(?<![\w.:/-])(?:[A-Za-z]:|\.{1,2})?(?:[/\\][^/\\\n:,]+?)*[/\\](?=[^/\\\s]+(?:\s|$))")
_PATIENCE_SECONDS = 2.0
_log = logging.getLogger("forerun")


@dataclass(frozen=True)
class Resident:
    entry: Entry
    model: ServedModel
    queue: RequestQueue

    @property
    def nbytes(self) -> int:
        return self.model.runtime.plan.nbytes

    def close(self) -> None:
        self.queue.cancel_all()
        self.model.runtime.close()


@contextlib.contextmanager
def opening_for_a_client(entry: Entry) -> Iterator[None]:
    """Nothing is downloaded. A failure is that model's alone, and only the log has its paths."""
    try:
        with cache_only():
            yield
    except Exception as error:
        is_known = isinstance(error, ForerunError | OSError | MemoryError)
        _log.error("%s cannot be loaded: %s", entry.name, error, exc_info=not is_known)
        cause = _FOLDERS.sub("", str(error)) if isinstance(error, ForerunError) else "See the server's log."
        status = 503 if isinstance(error, NotEnoughMemoryError) else 500
        raise ApiError(status, f"{entry.name} cannot be loaded: {cause}", "model_failed") from None


def free(holder: list[Resident]) -> None:
    """Returns once its memory is back. It comes in a list, so that no caller's frame keeps it."""
    resident = holder.pop()
    program = weakref.ref(resident.model.runtime.engine.model.backbone.program)
    resident.close()
    del resident
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while program() is not None and time.monotonic() < deadline:  # its last response may still be on its way out
        gc.collect()
        time.sleep(0.01)
