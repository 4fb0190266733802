"""Fit a curve with as few straight segments as an error allows."""

import itertools

import numpy as np

from tilewise.npu.fitting.curve import Curve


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
