"""What a model drafter's steps cost and bring on this machine and this text."""

from forerun.speculation.model_drafter import ModelDrafter

UNSURE = 0.125  # the usual chance of a free guess outside copied text
_HOPED_ACCEPTANCE = 0.6
_LEAST_EVIDENCE, _MOST_EVIDENCE = 4, 40  # in outcomes where no other source knew anything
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
        self._acceptance, self._evidence = _HOPED_ACCEPTANCE, float(_LEAST_EVIDENCE)
        self._timed, self._misses = 1, 0

    def gain(self, without: float) -> float:
        """By how much a step raises the chance that a token is right, from this chance without it."""
        return max(0.0, self._acceptance) * _room(without)

    def record_outcome(self, without: float, gain: int, *, missed: bool) -> None:
        self._misses = self._misses + 1 if missed else 0
        if self._misses >= _TELLING_MISSES:
            self._evidence = _LEAST_EVIDENCE
        # Least squares, with a fading memory.
        room = _room(without)
        self._evidence = min(self._evidence + room**2, _MOST_EVIDENCE)
        self._acceptance += room * (gain - room * self._acceptance) / self._evidence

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
        self._evidence = _LEAST_EVIDENCE


def _room(chance: float) -> float:
    """How much of its acceptance a model adds to a free guess. The power was fitted on SmolLM2."""
    return float((1 - chance) ** 1.75)
