"""Lets the engines of several models share the cores, a step at a time."""

import threading
import time
from collections import deque


class Turns:
    """Engines run in the order in which they asked.

    A turn lasts as long as the longest step of the one before it. So a model with short steps gets as much of the time
    as one that reads a long prompt, and not just as many steps.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[object] = deque()  # the first has the turn
        self._owed = 0.0  # seconds, to the engine that has the turn
        self._longest_step = 0.0
        self._step_began = 0.0

    def before_step(self, engine: object) -> None:
        with self._changed:
            if engine not in self._line:
                self._line.append(engine)
            self._changed.wait_for(lambda: self._line[0] is engine)
            self._step_began = time.perf_counter()

    def after_step(self, engine: object, *, has_more: bool) -> None:
        with self._changed:
            seconds = time.perf_counter() - self._step_began
            self._owed -= seconds
            self._longest_step = max(self._longest_step, seconds)
            if not has_more or self._owed <= 0:
                self.leave(engine)

    def leave(self, engine: object) -> None:
        with self._changed:
            if self._line and self._line[0] is engine:
                self._line.popleft()
                self._owed = self._longest_step if self._line else 0.0
                self._longest_step = 0.0
                self._changed.notify_all()
