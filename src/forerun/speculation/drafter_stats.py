"""What a model drafter's steps cost and bring on this machine and this text."""

from forerun.speculation.model_drafter import ModelDrafter

_PRIOR_ACCEPTANCE = 0.6  # hopeful, since a drafter that is never used is never measured
_PRIOR_ROW_COST = 0.12  # of a step, for a row of a prefill: they share one read of the weights
# Evidence is counted in outcomes where no other source knew anything.
_LEAST_EVIDENCE = 4  # so that one outcome moves the acceptance by a quarter at most
_MOST_EVIDENCE = 40  # so that it follows the text; the standard error of 40 outcomes is at most 0.08
_IMPLAUSIBLE = 0.5**12  # the chance of twelve misses in a row at an acceptance of one half
_SMOOTHING = 0.2  # the weight of the latest timing, so that a few replace the prior
_MAX_SLOWDOWN = 4  # times the usual; what takes longer was interrupted, and must not switch a drafter off
_USUAL_ROUNDS = 64  # in which a prefill has to pay, since most replies end well before their limit
_LEAST_REACH = 1.5  # since a right token also opens the way to the next step
_USUAL_BLOCK = 3
_HOPE = 0.001  # of acceptance for each pass without a step: some 40 undo one miss of a drafter that barely pays


class DrafterStats:
    """Costs are in one-row passes of the target."""

    def __init__(self, drafter: ModelDrafter) -> None:
        self.step_cost = self._size = drafter.size
        self.row_cost = _PRIOR_ROW_COST * drafter.size * drafter.reading_share  # of catching up
        self._block = min(drafter.block_size, _USUAL_BLOCK)
        self._acceptance = _PRIOR_ACCEPTANCE
        self._evidence = float(_LEAST_EVIDENCE)
        self._misses_chance = 1.0  # of all the misses since the last gain

    @property
    def token_cost(self) -> float:
        """A step's, shared among the tokens that it proposes."""
        return self.step_cost / self._block

    def accepted(self, length: int) -> float:
        """Of a usual draft of so many tokens."""
        return sum(self._acceptance**place for place in range(1, length + 1))

    def reach(self, block: int) -> float:
        """How many times its first token's gain a step brings, with a block of so many."""
        return max(_LEAST_REACH, 1 + self.accepted(block - 1))

    def gain(self, free_chance: float) -> float:
        """By how much a step raises the chance that a token is right, from this chance without it."""
        return self._acceptance * (1 - free_chance)

    def repays(self, backlog: int, room: int, saving: float) -> bool:
        """Whether the rounds that are left, of about two tokens and with this saving, outweigh catching up."""
        return self.row_cost * backlog < min(room / 2, _USUAL_ROUNDS) * saving

    def record_outcome(self, free_chance: float, gain: int) -> None:
        """Least squares, with a fading memory."""
        headroom = 1 - free_chance
        self._misses_chance = 1 if gain > 0 else self._misses_chance * (1 - self.gain(free_chance))
        self._evidence = min(self._evidence + headroom**2, _MOST_EVIDENCE)
        if self._misses_chance < _IMPLAUSIBLE:  # the text has changed, so what is known is old
            self._evidence = _LEAST_EVIDENCE
        error = gain - headroom * self._acceptance
        self._acceptance = max(0, self._acceptance + headroom * error / self._evidence)

    def record_step(self, cost: float) -> None:
        self.step_cost = _smoothed(self.step_cost, cost)

    def record_prefill(self, cost: float, rows: int) -> None:
        self.row_cost = _smoothed(self.row_cost, cost / rows)

    def record_unused(self) -> None:
        """A pass went by without a step. The estimates grow more hopeful and less firm, until it is tried again."""
        self._acceptance = min(1, self._acceptance + _HOPE)
        self._evidence = max(_LEAST_EVIDENCE, self._evidence - 1)
        self.step_cost += _HOPE * (self._size - self.step_cost)


def _smoothed(usual: float, latest: float) -> float:
    return usual + _SMOOTHING * (min(latest, _MAX_SLOWDOWN * usual) - usual)
