"""What a pass of n rows costs on this machine, learnt from the passes that are made anyway.

A shared machine's speed drifts by more than a few rows cost. So only the ratio of each pass to the
one before it is used. A Kalman filter fits those ratios with a curve that is straight between knots,
in the logarithm of time. Its prior ties the knots together, so a few passes place the whole curve.
"""

import math

import numpy as np
from numpy.typing import NDArray

_KNOTS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 128, 256, 512])
_MAX_ROWS = int(_KNOTS[-1])
_PRIOR_ROW_COST = 0.1  # of a one-row pass
_PRIOR_SPREAD = (1.2, 0.7)  # of all the rises together and of each alone, as shares of their size
_DRIFT = 2e-4  # of the prior's variance comes back at each pass: contexts grow, and batches change
_OUTLIER = 2.0  # standard deviations


def _rises_up_to() -> NDArray[np.float64]:
    """Row n says how much of each rise, from one knot to the next, lies below n rows."""
    return np.asarray(np.clip((np.arange(_MAX_ROWS + 1)[:, None] - _KNOTS[:-1]) / np.diff(_KNOTS), 0, 1), np.float64)


class PassCosts:
    def __init__(self) -> None:
        self._shares = _rises_up_to()
        self._rises = np.diff(np.log1p(_PRIOR_ROW_COST * (_KNOTS - 1)))
        together, alone = (spread * self._rises for spread in _PRIOR_SPREAD)
        self._prior = np.outer(together, together) + np.diag(alone**2)
        self._covariance = self._prior.copy()
        self._noise = 0.1**2  # the variance of a ratio's logarithm
        self._last: tuple[int, float] | None = None
        self._curve: list[float] = []
        self.most_rows = 1  # in a pass so far; far beyond them, the curve is a guess
        self.unit_seconds: float | None = None  # of a one-row pass, lately
        self._redraw()

    def __call__(self, rows: int) -> float:
        """In one-row passes."""
        return self._curve[rows] if rows <= _MAX_ROWS else self._curve[-1] * rows / _MAX_ROWS

    def interrupt(self) -> None:
        """Says that a pass of another kind came between."""
        self._last = None

    def record(self, rows: int, seconds: float) -> None:
        if seconds <= 0 or rows > _MAX_ROWS:
            return self.interrupt()
        self.most_rows = max(self.most_rows, rows)
        last, self._last = self._last, (rows, seconds)
        if last and last[0] != rows:
            self._update(self._shares[rows] - self._shares[last[0]], math.log(seconds / last[1]))
        unit = seconds / self(rows)
        self.unit_seconds = (
            unit if self.unit_seconds is None else self.unit_seconds * (unit / self.unit_seconds) ** 0.25
        )
        return None

    def _update(self, shares: NDArray[np.float64], measured: float) -> None:
        spread = self._covariance @ shares
        variance = float(shares @ spread) + self._noise
        bound = _OUTLIER * math.sqrt(variance)
        surprise = max(-bound, min(bound, measured - float(shares @ self._rises)))
        self._rises = self._rises + spread * (surprise / variance)
        if abs(surprise) < bound:  # otherwise it stays unsure, so that the next such surprise moves it as far
            self._covariance = self._covariance - np.outer(spread, spread / variance)
        self._covariance += _DRIFT * (self._prior - self._covariance)
        self._noise = max(0.02**2, self._noise * (0.95 + 0.05 * surprise**2 / variance))
        self._redraw()

    def _redraw(self) -> None:
        # No row is free, so a guess that is hopeless is never worth sending.
        self._curve = np.exp(self._shares @ np.maximum(self._rises, 0.005)).tolist()
