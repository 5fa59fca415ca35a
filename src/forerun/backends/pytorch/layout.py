"""Where a step's rows lie: all that the host works out from its segments, once for every layer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.backends.file_table import FileTable
from forerun.backends.ops import NO_PAGE, PAGE_TOKENS, UNDO_TOKENS, Segment

Arrays: TypeAlias = list[NDArray[Any]]

_SHORT_CONTEXT = 512


def slots_of(pages: Sequence[int], places: NDArray[Any]) -> NDArray[Any]:
    slots: NDArray[Any] = np.asarray(pages)[places // PAGE_TOKENS] * PAGE_TOKENS + places % PAGE_TOKENS
    return slots


def _held_slots(pages: Sequence[int], places: NDArray[Any]) -> NDArray[Any]:
    """The first slot that is held stands in for those before it: a mask would not hide a NaN in a freed page."""
    return slots_of(pages, np.maximum(places, pages.count(NO_PAGE) * PAGE_TOKENS))


def _runs(starts: NDArray[Any], lengths: Sequence[int]) -> NDArray[Any]:
    return np.concatenate([np.arange(start, start + n) for start, n in zip(starts, lengths, strict=True)])


def _rounded_up(length: int) -> int:
    return max(_SHORT_CONTEXT, 1 << (length - 1).bit_length())


class StepLayout:
    """With `rounds_up`, contexts are padded to a power of two, so that many steps have arrays of the same shapes."""

    def __init__(self, segments: Sequence[Segment], *, rounds_up: bool = False) -> None:
        self._segments, self._rounds_up = segments, rounds_up
        self.counts = tuple(len(segment.tokens) for segment in segments)
        self.notes_queries = any(segment.queries is not None for segment in segments)
        wanted = tuple(tuple(segment.wanted.items()) for segment in segments)
        self.outline = self.counts, wanted, self.notes_queries  # all that an operation may branch on

    def wanted(self, outputs: Sequence[str]) -> tuple[int, ...]:
        return tuple(max(segment.wanted.get(name, 0) for name in outputs) for segment in self._segments)

    def constant(self, values: tuple[float, ...]) -> Arrays:
        return [np.array(values)]

    def tokens(self) -> Arrays:
        return [np.array([token for segment in self._segments for token in segment.tokens])]

    def features(self, width: int) -> Arrays:
        given = (
            np.zeros((len(s.tokens), width), np.float32) if s.features is None else s.features for s in self._segments
        )
        return [np.concatenate(list(given))]

    def file_rows(self, table: FileTable) -> Arrays:
        return [table.rows(self._segments)]

    def positions(self) -> Arrays:
        return [np.concatenate([s.position - s.renumbered + np.arange(len(s.tokens)) for s in self._segments])]

    def places(self, counts: tuple[int, ...]) -> Arrays:
        """Of each row in its segment."""
        return [np.concatenate([np.arange(count) for count in counts])]

    def first_rows(self, have: tuple[int, ...], want: tuple[int, ...]) -> Arrays:
        return [_runs(np.cumsum(have) - have, want)]

    def last_rows(self, have: tuple[int, ...], want: tuple[int, ...]) -> Arrays:
        return [_runs(np.cumsum(have) - want, want)]

    def new_slots(self, cache_group: int) -> Arrays:
        slots = []
        for segment in self._segments:
            cached, pages = segment.tables[cache_group]
            slots.append(slots_of(pages, cached + np.arange(len(segment.tokens))))
        return [np.concatenate(slots)]

    def groups(self, counts: tuple[int, ...], cache_group: int) -> Arrays:
        """Sequences that attend in one call, with each segment's last rows, padded with their last row and slot.

        First, where those rows are among the groups' padded ones. Then three arrays for each group: its rows and
        the last key that each sees, both [sequences, queries], and its slots, [sequences, keys].
        """
        alike = defaultdict[tuple[bool, int], list[int]](list)  # so that padding wastes little
        cached, pages = zip(*(segment.tables[cache_group] for segment in self._segments), strict=True)
        lengths = np.add(cached, self.counts)
        for index in np.flatnonzero(counts).tolist():
            alike[counts[index] > UNDO_TOKENS + 1, _rounded_up(int(lengths[index]))].append(index)
        groups, places, taken = [], np.zeros(sum(counts), np.int64), 0
        for (_, rounded), members in alike.items():
            asking, ends, length = (np.array(each)[members, None] for each in (counts, np.cumsum(counts), lengths))
            before_end = np.minimum(np.arange(asking.max()) - asking, -1)
            keys = np.minimum(np.arange(rounded if self._rounds_up else length.max()), length - 1)
            slots = [_held_slots(pages[index], own) for index, own in zip(members, keys, strict=True)]
            groups += [ends + before_end, length + before_end, np.array(slots)]
            places[(ends + before_end).ravel()] = taken + np.arange(before_end.size)
            taken += before_end.size
        return [places, *groups]

    def timeline(self) -> Arrays:
        """The fields of a Timeline."""
        slots, settled, settles = np.array([segment.state for segment in self._segments]).T
        counts = np.array(self.counts)[:, None]
        replayed = (np.array([segment.position for segment in self._segments]) - settled)[:, None]
        times, logs = np.arange((replayed + counts).max()), np.arange(len(slots))[:, None] * UNDO_TOKENS
        new = len(slots) * UNDO_TOKENS + np.cumsum(counts)[:, None] + np.minimum(times - replayed - counts, -1)
        real = times < replayed + counts
        sources, rows = np.where(times < replayed, logs + times, new), np.flatnonzero(real & (times >= replayed))
        return [slots, settled > 0, sources, real, settles - settled, rows]
