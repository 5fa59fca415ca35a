"""A call while the engine works on it, with its progress bar."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.engine.stream import Condition
from forerun.engine.submission import Submission
from forerun.errors import ArgumentError

if TYPE_CHECKING:
    from tqdm import tqdm

_QUIET_SECONDS = 2  # a quicker batch shows no bar unless it is asked to
_REFRESH_SECONDS = 0.25


def _new_bar(total: int, wanted: bool | None) -> "tqdm[Any] | None":
    if not isinstance(wanted, bool | None):
        raise ArgumentError(f"progress_bar must be True or False, not {wanted!r:.40}.")
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if wanted is False or (wanted is None and not (is_watched and total > 1)):
        return None
    from tqdm import tqdm  # tqdm.auto warns in a notebook that lacks ipywidgets

    # Batched requests end in bursts, so only their average pace tells the time that is left.
    return tqdm(total=total, unit="prompt", delay=0 if wanted else _QUIET_SECONDS, miniters=0, smoothing=0)


class Submitted:
    """Leaving its `with` block cancels what is left. It only says what to wait for, so a thread or a task may wait."""

    def __init__(self, engine: Engine, requests: Sequence[Request], progress_bar: bool | None) -> None:
        self.submission = Submission(requests)
        self._engine = engine
        self._bar = _new_bar(len(requests), progress_bar)
        self._refresh_at = 0.0

    def waits(self) -> Iterator[Condition]:
        """Ends when all requests are done. The first error cancels the rest, and is raised."""
        submission = self.submission
        self._engine.submit(submission)
        while not (submission.ended or submission.failed):
            yield self._has_news
            self._refresh()
        self._engine.cancel(submission)
        yield lambda: submission.ended
        self._refresh()
        for request in submission.requests:
            if request.error:
                raise request.error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._engine.cancel(self.submission)
        if self._bar is not None:
            self._bar.close()

    def _has_news(self) -> bool:
        """The engine asks after each step, so this reads the clock and does not count the requests."""
        return self.submission.failed or (self._bar is not None and time.monotonic() >= self._refresh_at)

    def _refresh(self) -> None:
        if self._bar is not None:
            finished = sum(request.finished for request in self.submission.requests)
            self._bar.update(finished - self._bar.n)
            self._refresh_at = time.monotonic() + _REFRESH_SECONDS
