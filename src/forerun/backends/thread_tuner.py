"""How many of the pool's threads a short pass should use, learnt from the passes that are made anyway.

Fewer can be faster: when they saturate memory, when the last cores are slow, or when another process needs one.
Now and then a few passes try the next count up or down. Each is compared with a like pass just before it,
since a machine's speed drifts by more than the counts differ.
"""

from collections.abc import Hashable

_STEP = 0.75  # from one count to the next
_TRIAL_PASSES = 8
_LEAST_GAIN = 0.03  # less than this is noise
_HOPELESS = 0.5  # passes lost, after which a trial ends early
_PRICE = 0.004  # the share of time that lost trials may take
_SHORTEST_WAIT, _LONGEST_WAIT = 24, 512  # passes between trials


def ladder(threads: int, cores: int) -> list[int]:
    """The counts that are worth trying, from the highest. Of those above the cores, only the user's own is."""
    counts = [threads]
    while counts[-1] > 1:
        counts.append(max(1, min(cores, int(counts[-1] * _STEP))))
    return counts


class ThreadTuner:
    """Each pass asks threads(), and then tells record(). Like passes have equal keys."""

    def __init__(self, counts: list[int]) -> None:
        self._counts = counts
        self._chosen = 0
        self._direction = 1
        self._wait = _SHORTEST_WAIT
        self._usual: dict[Hashable, float] = {}  # this trial's passes with the chosen count, until they are compared
        self._pairs: list[tuple[float, float]] = []  # seconds with the chosen count, and with its rival

    @property
    def chosen(self) -> int:
        return self._counts[self._chosen]

    def threads(self, key: Hashable) -> int:
        return self._counts[self._chosen + self._direction * (key in self._usual)]

    def record(self, key: Hashable, seconds: float) -> None:
        if self._wait:
            self._wait -= len(self._counts) > 1
        elif key in self._usual:
            self._pairs.append((self._usual.pop(key), seconds))
            self._judge()
        elif seconds > 0:
            self._usual[key] = seconds

    def _judge(self) -> None:
        usual, rival = map(sum, zip(*self._pairs, strict=True))
        lost = (rival / usual - 1) * len(self._pairs)  # in passes
        if lost < _HOPELESS and len(self._pairs) < _TRIAL_PASSES:
            return
        # One stall must not decide, so the rival also has to win without its best pair.
        best = max(before - after for before, after in self._pairs)
        if usual - rival - best > _LEAST_GAIN * usual:
            self._chosen += self._direction
        else:
            self._direction = -self._direction
            self._wait = min(_LONGEST_WAIT, max(_SHORTEST_WAIT, int(lost / _PRICE)))
        if not 0 <= self._chosen + self._direction < len(self._counts):
            self._direction = -self._direction
            self._wait = max(self._wait, _SHORTEST_WAIT)
        self._usual.clear()
        self._pairs.clear()
