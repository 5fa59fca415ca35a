"""Which KV pages each sequence holds. Integers only: the back end owns the memory."""

from forerun.backends.ops import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        # A stack: pages that were used before come first, so memory grows only with the peak.
        self.free = list(reversed(range(size)))


class PageTable:
    """One sequence's pages, of which the first `length` slots are filled.

    No call comes between the two halves of a move, so Ctrl-C can neither lose nor duplicate a page.
    """

    def __init__(self, pool: PagePool) -> None:
        self._free = pool.free
        self.pages: list[int] = []
        self.length = 0

    @property
    def reach(self) -> int:
        """The most slots that reserve() could give now."""
        return (len(self.pages) + len(self._free)) * PAGE_TOKENS

    def reserve(self, slots: int) -> None:
        missing = pages_for(slots) - len(self.pages)
        assert missing <= len(self._free)
        if missing > 0:
            self.pages += self._free[: -missing - 1 : -1]
            del self._free[-missing:]

    def keep(self, length: int) -> None:
        """Commits the first `length` slots, and returns the pages after them to the pool."""
        count = pages_for(length)
        assert count <= len(self.pages)
        self.length = length
        self._free += self.pages[count:][::-1]
        del self.pages[count:]
