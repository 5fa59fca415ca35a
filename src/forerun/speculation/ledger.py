"""What a model drafter's steps cost and bring on this machine and this text."""

from forerun.speculation.model_drafter import ModelDrafter

_LEVELS = 4  # of how sure the free sources are
_HOPED_ACCEPTANCE = 0.6
_FEW_OUTCOMES, _MANY_OUTCOMES = 6, 60  # what the estimate of a gain is worth when it is a guess, and at most
_TELLING_MISSES = 12  # in a row: the text has changed
_REMEMBERED_TIMES = 16
_SLOWEST = 4  # times the usual; what takes longer was interrupted
_PROBING_SHARE = 0.01  # of the time goes to trying a drafter that seems not to pay
_PRIOR_READING = 0.12  # what a row of a long pass costs, in one-row passes


class Ledger:
    """Costs are in one-row passes of the target."""

    def __init__(self, drafter: ModelDrafter) -> None:
        self.step_cost = 1.2 * drafter.size
        self.row_cost = _PRIOR_READING * drafter.size * drafter.reading_share  # of catching up
        self.credit = 0.0
        self._gains = [_HOPED_ACCEPTANCE * (1 - (level + 0.5) / _LEVELS) ** 2 for level in range(_LEVELS)]
        self._outcomes = [_FEW_OUTCOMES] * _LEVELS
        self._timed, self._misses = 1, 0

    def gain(self, without: float) -> float:
        """By how much a step raises the chance that a token is right, from this chance without it."""
        return max(0.0, self._gains[_level(without)])

    def token_value(self, price: float) -> float:
        """A token that is right also opens the way to further steps, and so to what those would leave over."""
        chance = self.gain(0)
        return 1 + min(1, max(0, chance - price * self.step_cost) / (1.01 - chance))

    def record_outcome(self, without: float, gain: int, *, missed: bool) -> None:
        self._misses = self._misses + 1 if missed else 0
        if self._misses >= _TELLING_MISSES:
            self._outcomes = [_FEW_OUTCOMES - 1] * _LEVELS
        level = _level(without)
        self._outcomes[level] = min(self._outcomes[level] + 1, _MANY_OUTCOMES)
        self._gains[level] += (gain - self._gains[level]) / self._outcomes[level]

    def record_step(self, cost: float) -> None:
        self._timed = min(self._timed + 1, _REMEMBERED_TIMES)
        self.step_cost += (min(cost, _SLOWEST * self.step_cost) - self.step_cost) / self._timed

    def record_reading(self, cost: float, rows: int) -> None:
        self.row_cost += 0.3 * (min(cost / rows, _SLOWEST * self.row_cost) - self.row_cost)

    def earn(self, cost: float) -> None:
        self.credit += _PROBING_SHARE * cost

    def pay_for_probe(self, cost: float) -> None:
        """What is known by now is old, so it gives way to what the probe finds."""
        self.credit -= cost
        self._outcomes = [min(outcomes, _FEW_OUTCOMES) for outcomes in self._outcomes]


def _level(probability: float) -> int:
    return min(int(probability * _LEVELS), _LEVELS - 1)
