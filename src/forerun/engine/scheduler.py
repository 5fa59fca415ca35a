"""Decides how many tokens each sequence feeds in a step. It sees only lengths and pages."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from forerun.backends.ops import PAGE_TOKENS
from forerun.cache.pages import PageTable


class Schedulable(Protocol):
    @property
    def cache(self) -> PageTable: ...

    @property
    def length(self) -> int: ...


Item = TypeVar("Item", bound=Schedulable)


def _make_room(queue: Sequence[Item]) -> list[Item]:
    """Reserves pages for all that each sequence has so far, oldest first; returns those that got them.

    When pages run out the youngest give theirs up, and compute the same rows again later. The pool
    holds one whole context, so the oldest can always go on.
    """
    running: list[Item] = []
    for index, item in enumerate(queue):
        if item.cache.pages:
            for victim in reversed(queue[index + 1 :] if item.cache.reach < item.length else ()):
                victim.cache.keep(0)
                if item.cache.reach >= item.length:
                    break
        # A newcomer leaves a page for each older sequence to grow into, or it would soon be evicted.
        if item.cache.reach < item.length + (0 if item.cache.pages else len(running) * PAGE_TOKENS):
            break
        item.cache.reserve(item.length)
        running.append(item)
    return running


def schedule(queue: Sequence[Item], batch_size: int) -> list[tuple[Item, int]]:
    """Every decoding sequence feeds its one token. Prompts share `batch_size` rows, oldest first."""
    work, budget = [], batch_size
    for item in _make_room(queue):
        count = item.length - item.cache.length
        if count > 1:
            count = min(count, budget)
            budget -= count
        if count:
            work.append((item, count))
    return work
