"""Which KV pages and which recurrent state each sequence holds. Integers only: the back end owns the memory."""

from collections import deque
from collections.abc import Callable

from forerun.backends.ops import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    def __init__(self, size: int, states: int = 0) -> None:
        self.size, self.recurrent = size, states > 0
        # Stacks: what was used before comes first, so memory grows only with the peak.
        self.free = list(reversed(range(size)))
        self.free_states = list(reversed(range(states)))
        self.abandoned: deque[PageTable] = deque()  # any thread may add to it, even in the middle of a step
        # A prompt cache gives one back when asked, and says whether it could.
        self.evict_page: Callable[[], bool] = lambda: False
        self.evict_state: Callable[[], bool] = lambda: False

    def reclaim(self) -> None:
        while self.abandoned:
            self.abandoned[0].keep(0)
            self.abandoned.popleft()


class PageTable:
    """One sequence's pages, of which the first `length` slots are filled, and its state if the model has any.

    No call comes between the two halves of a move, so Ctrl-C can neither lose nor duplicate a page.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool, self._free = pool, pool.free
        self.pages: list[int] = []
        self.shared = 0  # the first pages belong to the prompt cache, and are only read
        self.length = 0
        self.state: int | None = None
        self.settled = 0  # tokens that the state cannot take back

    def reach(self, slots: int) -> int:
        """How many of these slots reserve() can give. The prompt cache makes way for them."""
        pool = self._pool
        if pool.recurrent and self.state is None and not (pool.free_states or pool.evict_state()):
            return 0
        while len(self.pages) + len(self._free) < pages_for(slots) and pool.evict_page():
            pass
        return min(slots, (len(self.pages) + len(self._free)) * PAGE_TOKENS)

    def fits(self, slots: int) -> bool:
        return self.reach(slots) == slots

    def reserve(self, slots: int) -> None:
        missing, fits = pages_for(slots) - len(self.pages), self.fits(slots)
        assert fits
        if slots and self._pool.recurrent and self.state is None:
            self.state = self._pool.free_states[-1]
            del self._pool.free_states[-1]
        if missing > 0:
            self.pages += self._free[: -missing - 1 : -1]
            del self._free[-missing:]

    def keep(self, length: int) -> None:
        """Commits the first `length` slots, and returns the pages after them to the pool.

        A state that has settled on more tokens than that keeps none, and they are computed again.
        """
        length = length if length >= max(self.settled, self.shared * PAGE_TOKENS) else 0
        count = pages_for(length)
        assert count <= len(self.pages)
        first_own = max(count, self.shared)
        self.length, self.shared = length, self.shared if length else 0
        self._free += self.pages[first_own:][::-1]
        del self.pages[count:]
        if length == 0 and self.state is not None:
            self._pool.free_states += [self.state]
            self.state, self.settled = None, 0
