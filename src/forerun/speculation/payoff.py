"""Whether planning drafts pays for its own time. On a small model or on many cores, it can take longer than a pass.

Times are in tokens of plain decoding. A round is one step of one sequence.
"""

_ALLOWANCE = 0.02  # of a round: what planning may lose in the long run
_FIRST_CREDIT = 8.0
_MOST_CREDIT = 64.0  # so that good text long ago does not pay for much bad text now
_FEWEST_STEPS = 8  # between two rests: a draft needs what the passes before it have shown
_LONGEST_REST = 2048  # steps; a stall must not switch drafts off for good
_SMOOTHING = 0.1


class Payoff:
    def __init__(self) -> None:
        self._credit = _FIRST_CREDIT
        self._planning = 0.0  # of a round, lately
        self._steps = 0
        self._rest = 0  # in steps, so that a large batch does not leave a long rest to the one request after it

    def sits_out(self) -> bool:
        if not self._rest:
            return False
        self._rest -= 1
        return True

    def record(self, rounds: int, saved: float, planning: float) -> None:
        """A step of so many sequences. `saved` is the accepted tokens, less the time of rows and of draft models."""
        self._steps += 1
        self._planning += _SMOOTHING * (planning / rounds - self._planning)
        self._credit = min(_MOST_CREDIT, self._credit + rounds * _ALLOWANCE + saved - planning)
        if self._planning <= _ALLOWANCE:  # stepping aside would gain nothing
            self._credit = max(0, self._credit)
        elif self._credit < 0 and self._steps >= _FEWEST_STEPS:
            self._rest = min(_LONGEST_REST, int(-self._credit / (_ALLOWANCE * rounds)))
            self._credit = 0
            self._steps = 0
