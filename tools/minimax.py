"""Weighted minimax polynomials, in mpmath so that every machine gets the same bits."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import mpmath as mp

Real = Any

_GRID_POINTS = 600
_MOST_EXCHANGES = 30


class Problem:
    """Make max |weight(t) * (P(t) - target(t))| least, for t from low to high."""

    def __init__(
        self, target_and_weight: Callable[[Real], tuple[Real, Real]], low: Real, high: Real
    ) -> None:
        middle, radius = (mp.mpf(high) + low) / 2, (mp.mpf(high) - low) / 2
        angles = (mp.mpf(2 * n + 1) / (2 * _GRID_POINTS) for n in range(_GRID_POINTS))
        # Chebyshev points: dense at the ends, and never on a removable singularity there or at 0.
        self.points = [middle - radius * mp.cospi(angle) for angle in angles]
        self.targets, weights = zip(*map(target_and_weight, self.points), strict=True)
        self.weights = list(map(abs, weights))

    def errors(self, coefficients: Sequence[Real]) -> list[Real]:
        highest_first = coefficients[::-1]
        rows = zip(self.points, self.targets, self.weights, strict=True)
        return [weight * (mp.polyval(highest_first, t) - target) for t, target, weight in rows]

    def error(self, coefficients: Sequence[Real]) -> Real:
        return max(map(abs, self.errors(coefficients)))

    def minimax(self, terms: int) -> list[Real]:
        """Remez's exchange: level the error on terms + 1 points, then move them to its peaks."""
        chosen = [(2 * n + 1) * _GRID_POINTS // (2 * terms + 2) for n in range(terms + 1)]
        for _ in range(_MOST_EXCHANGES):
            rows = [
                [*(self.points[at] ** k for k in range(terms)), (-1) ** n / self.weights[at]]
                for n, at in enumerate(chosen)
            ]
            *coefficients, _ = mp.lu_solve(rows, [self.targets[at] for at in chosen])
            peaks = _alternating_peaks(self.errors(coefficients), terms + 1)
            if peaks == chosen:
                return coefficients
            chosen = peaks
        raise ArithmeticError("The exchange did not settle.")

    def rounded(self, coefficients: Sequence[Real], digits: int) -> list[Real]:
        """Round from the lowest degree up, letting the higher terms make up for each rounding."""
        result = list(coefficients)
        samples = list(zip(self.points, self.weights, strict=True))[::10]
        for degree in range(len(result)):
            with mp.workprec(digits):
                nearest = +result[degree]
            lost, result[degree] = result[degree] - nearest, nearest
            if higher := range(degree + 1, len(result)):
                basis = mp.matrix([[weight * t**k for k in higher] for t, weight in samples])
                wanted = mp.matrix([weight * lost * t**degree for t, weight in samples])
                changes = mp.lu_solve(basis.T * basis, basis.T * wanted)
                for k, change in zip(higher, changes, strict=True):
                    result[k] += change
        return result


def _alternating_peaks(errors: Sequence[Real], count: int) -> list[int]:
    def size(at: int) -> Real:
        return abs(errors[at])

    runs = groupby(range(len(errors)), key=lambda at: errors[at] > 0)
    peaks = [max(run, key=size) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if size(peaks[0]) < size(peaks[-1]) else -1)
    return peaks
