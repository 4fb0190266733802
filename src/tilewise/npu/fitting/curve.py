"""A function as points that lie densest where it bends, and the polylines that follow them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewise.npu.quantize.grids import Floats

Function: TypeAlias = Callable[[Floats], Floats]

_MAX_POINTS = 2**15
_FIRST_POINTS = 1024
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# A jump is narrowed to this fraction of its position, or of the range where it lies at zero.
_NARROWEST, _NARROWEST_AT_ZERO = 2.0**-17, 2.0**-28


@dataclass(frozen=True)
class Curve:
    """Points in rising order of x. `resolved` is false if the function has more detail."""

    x: Floats
    y: Floats
    resolved: bool = True

    @property
    def low(self) -> float:
        return float(self.x[0])

    @property
    def high(self) -> float:
        return float(self.x[-1])

    def thinned(self, count: int) -> "Curve":
        """About `count` of the points, with both ends."""
        kept = np.unique(np.linspace(0, len(self.x) - 1, count).round().astype(int))
        return Curve(self.x[kept], self.y[kept], resolved=False)

    def turning_points(self) -> np.ndarray:
        """The indices at which the curve turns from rising to falling, or back."""
        moving = np.flatnonzero(np.diff(self.y))
        directions = np.sign(np.diff(self.y)[moving])
        return np.asarray(moving[1:][directions[1:] != directions[:-1]])


def scattered(low: float, high: float, count: int = _FIRST_POINTS) -> Floats:
    """Points that cover a range evenly but irregularly, so that no period can hide among them."""
    cells = np.arange(count)
    inside = (cells + (0.5 + cells * _GOLDEN_RATIO) % 1) / count
    return np.concatenate([[low], low + (high - low) * inside, [high]])


def sample(
    function: Function, start: Floats, accuracy: float, allowed: Function = np.asarray
) -> Curve:
    """Add points to `start` until straight lines between them are within `accuracy`.

    `allowed` moves a new point to the nearest one that is worth having.
    """
    x = np.unique(start)
    y = function(x)
    narrowest_at_zero = _NARROWEST_AT_ZERO * (x[-1] - x[0])
    while len(x) <= _MAX_POINTS:
        middle = allowed((x[:-1] + x[1:]) / 2)
        value = function(middle)
        bends = np.abs(value - np.interp(middle, x, y)) > accuracy
        has_room = np.diff(x) > np.maximum(_NARROWEST * np.abs(middle), narrowest_at_zero)
        split = np.flatnonzero(bends & has_room & (middle > x[:-1]) & (middle < x[1:]))
        if not split.size:
            return Curve(x, y)
        x, y = np.insert(x, split + 1, middle[split]), np.insert(y, split + 1, value[split])
    return Curve(x, y, resolved=False)


def fit_segments(curve: Curve, error: float, limit: int, *, at_zero: bool) -> Curve | None:
    """The knots of a polyline within about `error`, or None if it takes over `limit` segments.

    The curve's lowest and highest points are knots, so that calibration gives the polyline the
    curve's own output scale. With `at_zero`, so is x = 0.
    """
    fixed = {0, len(curve.x) - 1}
    for extreme in (curve.y.min(), curve.y.max()):
        # Of a flat end, take the inner edge: calibration need not reach any farther.
        reached = np.flatnonzero(curve.y == extreme)
        fixed.add(int(reached[np.abs(reached - len(curve.x) / 2).argmin()]))
    if at_zero:
        fixed.update(np.flatnonzero(curve.x == 0).tolist())
    knots = [0]
    for stop in sorted(fixed)[1:]:
        while knots[-1] < stop:
            knots.append(_farthest_end(curve, knots[-1], stop, error))
            if len(knots) > limit + 1:
                return None
    return _centred(curve, knots, fixed)


def _deviation(curve: Curve, start: int, end: int) -> float:
    """The curve's largest signed distance from its chord."""
    x, y = curve.x[start : end + 1], curve.y[start : end + 1]
    distance = y - y[0] - (x - x[0]) * ((y[-1] - y[0]) / (x[-1] - x[0]))
    return float(distance[np.abs(distance).argmax()])


def _farthest_end(curve: Curve, start: int, stop: int, error: float) -> int:
    good, bad, stride = start + 1, stop + 1, 8
    while bad - good > 1:
        # Gallop until a chord fails, then bisect.
        end = min(good + stride, stop) if bad > stop else (good + bad) // 2
        stride *= 2
        if abs(_deviation(curve, start, end)) <= error:
            good = end
        else:
            bad = end
    return good


def _centred(curve: Curve, knots: list[int], fixed: set[int]) -> Curve:
    """Chords lie wholly on one side of a bend; moving the knots across halves the error."""
    deviations = np.array([_deviation(curve, *ends) for ends in itertools.pairwise(knots)])
    before, after = deviations[:-1], deviations[1:]
    shared = np.where(np.abs(before) < np.abs(after), before, after) * (before * after > 0)
    movable = [knot not in fixed for knot in knots[1:-1]]
    y = curve.y[knots]
    y[1:-1] += 0.55 * shared * movable
    return Curve(curve.x[knots], np.clip(y, curve.y.min(), curve.y.max()))
