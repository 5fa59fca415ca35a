"""Decides which sequences take part in a step, and how many tokens each feeds. It sees only lengths and pages."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

from forerun.backends.ops import PAGE_TOKENS
from forerun.cache.manager import SequenceCache

_ROWS_BESIDE_STREAMS = 64  # of prompts, in a step that others are waiting for; a pass is compute-bound well before


class Schedulable(Protocol):
    @property
    def cache(self) -> SequenceCache: ...

    @property
    def length(self) -> int: ...

    @property
    def paused(self) -> bool:
        """Whether it waits for its reader."""

    @property
    def next_boundary(self) -> int:
        """A chunk of its prompt may not go past this position."""


Item = TypeVar("Item", bound=Schedulable)
Group = TypeVar("Group", bound=Hashable)


class FairQueue(Generic[Group, Item]):
    """Shares the places in a batch equally between groups of sequences, however many sequences each has.

    A group goes to the back when its first sequence ends. So if places or pages are too few for all
    groups, each still gets to the front after at most one sequence of every other.
    """

    def __init__(self) -> None:
        self.groups: dict[Group, list[Item]] = {}

    def add(self, group: Group, items: Iterable[Item]) -> None:
        self.groups[group] = list(items)

    def remove(self, group: Group, item: Item) -> None:
        """The group stays, even if it is now empty."""
        items = self.groups[group]
        if item is items[0]:
            self.groups[group] = self.groups.pop(group)
        items.remove(item)

    def place(self, places: int) -> dict[Item, Group]:
        """In order of priority: the first sequence of each group, then the second of each, and so on."""
        turns = deque((group, iter(items)) for group, items in self.groups.items())
        placed: dict[Item, Group] = {}
        while turns and len(placed) < places:
            group, items = turns.popleft()
            item = next((item for item in items if not item.paused), None)
            if item is not None:
                placed[item] = group
                turns.append((group, items))
        return placed


def _preempt_until(succeeds: Callable[[], bool], victims: list[Item]) -> bool:
    while not succeeds():
        if not victims:
            return False
        victims.pop().cache.keep(0)
    return True


def _make_room(
    queue: Sequence[Item], idle: Sequence[Item], admit: Callable[[Item, int], bool], waits: Callable[[Item], bool]
) -> list[Item]:
    """Reserves pages for all that each sequence has so far, in order; returns those that got them.

    When pages run out the idle give theirs up, and then the last in the queue. They compute again later what
    the prompt cache has lost of them. The pool holds one whole context, so the first can always go on.
    """
    running: list[Item] = []
    for index, item in enumerate(queue):
        if not item.cache.length or not item.cache.reserve(item.length):
            victims = [victim for victim in (*queue[index + 1 :], *idle) if victim.cache.is_held]
            if not item.cache.length:
                # A newcomer leaves a page for each older sequence to grow into, or it would soon be evicted.
                room = item.length + (0 if item.cache.is_held else len(running) * PAGE_TOKENS)
                item.cache.keep(0)
                if waits(item):
                    continue
                if not _preempt_until(partial(admit, item, room), victims):
                    break
            if not _preempt_until(partial(item.cache.reserve, item.length), victims):
                break
        running.append(item)
    return running


def schedule(
    queue: Sequence[Item],
    batch_size: int,
    admit: Callable[[Item, int], bool],
    idle: Sequence[Item] = (),
    leaders: int = 0,
    waits: Callable[[Item], bool] = lambda item: False,
) -> list[tuple[Item, int]]:
    """Every decoding sequence feeds its one token, and prompts share `batch_size` rows.

    admit(item, slots) starts an empty sequence from the prompt cache, if it can then have that many slots.
    It is passed over if waits(item): another in the queue, which does not wait, is reading its prefix.
    `idle` sequences have pages but no place. The first `leaders` of the queue are each the first of its group.
    """
    running = _make_room(queue, idle, admit, waits)
    counts = {index: item.next_boundary - item.cache.length for index, item in enumerate(running)}
    reading = [index for index, item in enumerate(running) if item.length - item.cache.length > 1]
    budget = batch_size if len(reading) == len(running) else min(batch_size, _ROWS_BESIDE_STREAMS)
    # Half of the rows go to the shortest prompts, so that a long one holds up no short one.
    shares = dict.fromkeys(reading, 0)
    quick = [index for index in reading if counts[index] < counts[reading[0]]]
    quick.sort(key=lambda index: (index >= leaders, counts[index]))
    for indices, rows in ((quick, budget // 2), (reading, budget)):
        for index in indices:
            taken = min(counts[index] - shares[index], rows, budget)
            shares[index] += taken
            rows -= taken
            budget -= taken
    return [(running[index], count) for index, count in (counts | shares).items() if count]


def schedule_whole(queue: Sequence[Item], batch_size: int) -> list[tuple[Item, int]]:
    """For an encoder, which holds no pages and cannot read a text in chunks. The first goes in however long it is."""
    work: list[tuple[Item, int]] = []
    for item in queue:
        if not work or item.length <= batch_size:
            work.append((item, item.length))
            batch_size -= item.length
    return work
