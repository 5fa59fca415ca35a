"""What a pass of n rows costs on this machine, learnt from the passes that are made anyway.

A shared machine's speed drifts by more than a few rows cost. So only the ratio of each pass to the
one before it is used. A Kalman filter fits those ratios with a curve that is straight between knots,
in the logarithm of time. Its prior ties the knots together, so a few passes place the whole curve.
"""

import math

import numpy as np
from numpy.typing import NDArray

# Dense where drafts are decided and one row can start a new tile, and sparse where the cost is nearly linear.
_KNOTS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 128, 256, 512])
_PRIOR_ROW_COST = 0.1  # of a one-row pass: cheap enough that the first drafts are sent, and so measured
_NOISE = 0.1**2  # the variance of a ratio's logarithm: two like passes on a busy machine are some 10% apart
_OUTLIER = 2.0  # standard deviations, which hold 95% of normal noise; a stall counts for no more
_DRIFT = 2e-4  # of the prior's variance comes back at each update, most in 5,000: contexts grow, and batches change
_LEAST_RISE = 0.005  # no row is free, so a guess that is hopeless is never worth sending


class PassCosts:
    def __init__(self) -> None:
        # Row n says how much of each rise, from one knot to the next, lies below n rows.
        rows = np.arange(_KNOTS[-1] + 1)[:, None]
        self._shares = np.clip((rows - _KNOTS[:-1]) / np.diff(_KNOTS), 0, 1)
        self._rises = np.diff(np.log1p(_PRIOR_ROW_COST * (_KNOTS - 1)))
        # The rises may be off by their own size, all together and each alone.
        self._prior = np.outer(self._rises, self._rises) + np.diag(self._rises**2)
        self._covariance = self._prior.copy()
        self._curve = self._tabulated()
        self._last: tuple[int, float] | None = None
        self.most_rows = 1  # in a pass so far; far beyond them, the curve is a guess
        self.unit_seconds = 0.0  # of a one-row pass, going by the last pass; 0 before the first
        self.cold_seconds = 0.0  # that the last pass took beyond the curve, if it was cold

    def __call__(self, rows: int) -> float:
        """In one-row passes."""
        last = len(self._curve) - 1
        return self._curve[rows] if rows <= last else self._curve[last] * rows / last

    def interrupt(self) -> None:
        """Says that a pass of another kind came between."""
        self._last, self.cold_seconds = None, 0.0

    def record_cold(self, rows: int, seconds: float) -> None:
        """Later passes of its shape will be faster, so it says nothing of the curve."""
        self.interrupt()
        self.cold_seconds = max(0, seconds - self.unit_seconds * self(rows))

    def record(self, rows: int, seconds: float) -> None:
        if seconds <= 0 or rows >= len(self._curve):
            self.interrupt()
            return
        last_rows, last_seconds = self._last or (rows, seconds)
        if last_rows != rows:
            self._update(self._shares[rows] - self._shares[last_rows], math.log(seconds / last_seconds))
        self._last, self.cold_seconds = (rows, seconds), 0.0
        self.most_rows = max(self.most_rows, rows)
        self.unit_seconds = seconds / self(rows)

    def _update(self, shares: NDArray[np.float64], measured: float) -> None:
        spread = self._covariance @ shares
        variance = float(shares @ spread) + _NOISE
        bound = _OUTLIER * math.sqrt(variance)
        residual = max(-bound, min(bound, measured - float(shares @ self._rises)))
        self._rises += spread * (residual / variance)
        if abs(residual) < bound:  # otherwise it stays unsure, so that the next such residual moves it as far
            self._covariance -= np.outer(spread, spread / variance)
        self._covariance += _DRIFT * (self._prior - self._covariance)
        self._curve = self._tabulated()

    def _tabulated(self) -> list[float]:
        curve: list[float] = np.exp(self._shares @ np.maximum(self._rises, _LEAST_RISE)).tolist()
        return curve
