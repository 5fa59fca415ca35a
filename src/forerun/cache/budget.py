"""One memory limit over all that the prompt cache holds: every model's pages, and recurrent snapshots."""

import weakref
from typing import Protocol


class Store(Protocol):
    @property
    def held_bytes(self) -> int: ...

    def oldest_use(self) -> int | None:
        """Of what evict() would drop; None if it can drop nothing."""

    def evict(self) -> bool: ...


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.stores: weakref.WeakSet[Store] = weakref.WeakSet()
        self._clock = 0

    @property
    def held_bytes(self) -> int:
        return sum(store.held_bytes for store in self.stores)

    def now(self) -> int:
        self._clock += 1
        return self._clock

    def make_room(self, more: int = 0) -> bool:
        """Drops what was used longest ago. Pages that running requests read count too, but stay."""
        while more <= self.limit < self.held_bytes + more:
            uses = {store: use for store in self.stores if (use := store.oldest_use()) is not None}
            if not uses:
                break
            min(uses, key=uses.__getitem__).evict()
        return self.held_bytes + more <= self.limit
