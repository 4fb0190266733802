"""Polynomials and sums of sigmoids, which need no fusion of Conv with Clip."""

from collections.abc import Iterator

import numpy as np
from numpy.polynomial import chebyshev

from tilewise.npu.fitting.curve import Curve
from tilewise.npu.fitting.network import (
    INPUT,
    Candidate,
    Layer,
    affine,
    apply,
    shift,
    spread,
    weighted_sum,
)
from tilewise.npu.fitting.task import Task
from tilewise.npu.quantize.grids import Floats
from tilewise.npu.quantize.schemes import has_8_bits

_MAX_DEGREE = 15
# At 8 bits the rounding of their inputs outweighs what more than a few sigmoids would gain.
_MAX_SIGMOIDS, _MAX_SIGMOIDS_AT_8_BITS = 8, 3
_FIT_POINTS = 160
_FIT_EVALUATIONS = 30
# Large weights that cancel, and steep sigmoids, fit well in float and badly once rounded.
_WEIGHT_PENALTY = 0.01
_SLOPE_PENALTY = 2e-4


def polynomials(x: Layer, curve: Curve, task: Task) -> Iterator[Candidate]:
    """Horner's rule in a variable scaled to [-1, 1], with one value per element throughout."""
    centre, radius = (curve.low + curve.high) / 2, (curve.high - curve.low) / 2
    if x is INPUT:
        centre = float(task.input_grid.snap(centre))  # Whole steps move without rounding.
    t = affine(apply("Clip", x, curve.low, curve.high), 1 / radius, -centre / radius)
    nodes = chebyshev.chebpts1(_FIT_POINTS)
    values = np.interp(centre + radius * nodes, curve.x, curve.y)
    series = chebyshev.chebfit(nodes, values, _MAX_DEGREE)
    allowed = task.tolerance * task.span
    for degree in range(1, _MAX_DEGREE + 1):
        if np.abs(chebyshev.chebval(nodes, series[: degree + 1]) - values).max() > allowed:
            continue
        powers = chebyshev.cheb2poly(series[: degree + 1])
        powers = np.pad(powers, (0, degree + 1 - len(powers)))
        powers[np.abs(powers) < allowed / 100] = 0
        if powers[-1] or degree == 1:
            yield Candidate(f"polynomial of degree {degree}", _horner(t, powers))


def _horner(t: Layer, powers: Floats) -> Layer:
    """An even or an odd polynomial is one in t squared, of half the degree."""
    if len(powers) > 2 and not powers[1::2].any():
        return _horner(apply("Mul", t, t), powers[::2])
    if len(powers) > 2 and not powers[2::2].any():
        return shift(apply("Mul", _horner(apply("Mul", t, t), powers[1::2]), t), powers[0])
    result = affine(t, powers[-1], powers[-2])
    for coefficient in powers[-3::-1]:
        result = shift(apply("Mul", result, t), coefficient)
    return result


def sigmoid_sums(x: Layer, curve: Curve, task: Task) -> Iterator[Candidate]:
    """Conv, Sigmoid, Conv, with every slope, centre and weight fitted."""
    points = curve.thinned(_FIT_POINTS)
    if not np.ptp(points.y):
        return
    centre, radius = (curve.low + curve.high) / 2, (curve.high - curve.low) / 2
    inside = apply("Clip", x, curve.low, curve.high)
    most = _MAX_SIGMOIDS_AT_8_BITS if has_8_bits(task.scheme) else _MAX_SIGMOIDS
    # Each stretch between two turns takes a sigmoid of its own.
    for count in range(len(curve.turning_points()) + 1, most + 1):
        slopes, offsets, weights = _fit((points.x - centre) / radius, points.y / task.span, count)
        linear = spread(inside, slopes / radius, offsets - slopes * centre / radius)
        weights = weights * task.span
        output = weighted_sum(apply("Sigmoid", linear), weights[:-1], weights[-1])
        yield Candidate("1 sigmoid" if count == 1 else f"{count} sigmoids", output)


def _fit(t: Floats, y: Floats, count: int) -> tuple[Floats, Floats, Floats]:
    """Slopes and offsets by nonlinear least squares; for each, the weights are a linear problem."""
    from scipy.optimize import least_squares  # Slow to import, and only fitting needs it.

    penalty = _WEIGHT_PENALTY * np.eye(count, count + 1)
    wanted = np.concatenate([y, np.zeros(count)])

    def solve(shape: Floats) -> tuple[Floats, Floats]:
        sigmoids = 0.5 + 0.5 * np.tanh(0.5 * (t[:, None] * shape[:count] + shape[count:]))
        matrix = np.vstack([np.column_stack([sigmoids, np.ones_like(t)]), penalty])
        weights = np.linalg.solve(matrix.T @ matrix, matrix.T @ wanted)
        return weights, np.concatenate([matrix @ weights - wanted, _SLOPE_PENALTY * shape])

    # Start with an equal share of the function's rise and fall for each sigmoid.
    travel = np.concatenate([[0], np.cumsum(np.abs(np.diff(y)))]) + 1e-6 * (t + 1)
    edges = np.interp(np.linspace(0, travel[-1], count + 1), travel, t)
    slopes = np.minimum(3 / np.diff(edges), 100)
    start = np.concatenate([slopes, -slopes * (edges[:-1] + edges[1:]) / 2])
    shape = least_squares(lambda shape: solve(shape)[1], start, max_nfev=_FIT_EVALUATIONS).x
    return shape[:count], shape[count:], solve(shape)[0]
