"""Any function as one to three of the chip's own activations, with scales and shifts between.

An activation is one layer, or none after a Conv. Nothing here knows a function by name: that Exp
is a shifted Elu, or Atan two Tanhs, comes out of a least-squares search over all the curves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

from tilewise.npu.fitting.curve import Curve
from tilewise.npu.fitting.network import ACTIVATIONS, INPUT, Candidate, Layer, affine, apply
from tilewise.npu.fitting.task import Task
from tilewise.npu.quantize.grids import Floats, IntegerGrid
from tilewise.npu.quantize.schemes import has_8_bits

# Each activation can add about one turn, so a function with more is left to the folds and ramps.
_MOST_TURNS = 3
_POINTS = 28
# Random starts are cheap to score and dear to refine. With these a wiring takes about 30 ms.
_STARTS, _REFINED, _STEPS = 400, 32, 24
_OFFERED = 2
# The search reads curves from a table, which goes on in a straight line beyond its reach.
_REACH, _CELLS = 16.0, 4096
# A scale or shift this near to doing nothing moves no result by a hundredth of an 8-bit step.
_NEGLIGIBLE = 2e-5


@dataclass(frozen=True)
class _Wiring:
    """Which unit each one reads, with -1 for the input. Those that none reads are summed."""

    reads: tuple[int, ...]
    adds_input: bool = False

    @property
    def terms(self) -> list[int]:
        unread = [unit for unit in range(len(self.reads)) if unit not in self.reads]
        return unread + [-1] * self.adds_input


# In rising order of cost.
_WIRINGS = (
    _Wiring((-1,)),
    _Wiring((-1, 0)),
    _Wiring((-1,), adds_input=True),
    _Wiring((-1, -1)),
    _Wiring((-1, 0, 1)),
    _Wiring((-1, 0), adds_input=True),
    _Wiring((-1, 0, -1)),
    _Wiring((-1, -1, -1)),
)


@dataclass(frozen=True)
class _Problem:
    """Points with t from -1 to 1 and y from 0 to 1. Tuples, so that like curves share a search."""

    t: tuple[float, ...]
    y: tuple[float, ...]
    activations: tuple[str, ...]
    # The step between a tensor's values, as a fraction of its range.
    resolution: float


@dataclass(frozen=True)
class _Fits:
    """Networks of one wiring, a row each. Unit i is kinds[i] of slopes[i] * input + offsets[i]."""

    problem: _Problem
    wiring: _Wiring
    kinds: np.ndarray
    slopes: Floats
    offsets: Floats

    def rows(self, index: np.ndarray) -> "_Fits":
        kinds, slopes, offsets = self.kinds[index], self.slopes[index], self.offsets[index]
        return replace(self, kinds=kinds, slopes=slopes, offsets=offsets)

    def run(self, t: Floats) -> tuple[list[Floats], list[Floats]]:
        """Each unit's values, then the input's; and each curve's slope where it is read."""
        values = [np.broadcast_to(t, (len(self.kinds), len(t)))] * (len(self.wiring.reads) + 1)
        gradients = []
        table = _table(self.problem.activations)
        for unit, source in enumerate(self.wiring.reads):
            z = self.slopes[:, unit, None] * values[source] + self.offsets[:, unit, None]
            place = (z + _REACH) * (_CELLS / (2 * _REACH))
            cell = np.clip(place, 0, _CELLS - 1).astype(np.intp)
            index = cell + (_CELLS + 1) * self.kinds[:, unit, None]
            rise = table[index + 1] - table[index]
            values[unit] = table[index] + rise * (place - cell)
            gradients.append(rise * (_CELLS / (2 * _REACH)))
        return values, gradients


@dataclass(frozen=True)
class _Solution:
    """The best weights of the terms, and last the constant, with what a step needs to know."""

    weights: Floats
    # The squared error, with the noise that rounding each tensor would add.
    loss: Floats
    normal_matrix: Floats
    descent: Floats


def activation_networks(
    x: Layer, curve: Curve, task: Task, activations: Sequence[str]
) -> Iterator[Candidate]:
    """The best few of each wiring, even if poor: the next wiring is then searched only if asked."""
    height = float(np.ptp(curve.y))
    if not activations or not height or len(curve.turning_points()) > _MOST_TURNS:
        return
    problem = _problem(curve, task, activations)
    centre, radius = (curve.low + curve.high) / 2, (curve.high - curve.low) / 2
    for wiring in _WIRINGS:
        found = _search(problem, wiring)
        versions = [found]
        if x is INPUT and has_8_bits(task.scheme) and isinstance(task.input_grid, IntegerGrid):
            versions.append(_in_whole_steps(found, centre / radius, task.input_grid.scale / radius))
        for row in range(len(found.kinds)):
            for fits in versions:
                yield _candidate(fits.rows(np.array([row])), x, curve)


def _problem(curve: Curve, task: Task, activations: Sequence[str]) -> _Problem:
    """Half of the points crowd the ends, as Chebyshev's do, and half go where the curve moves."""
    t = np.interp(curve.x, [curve.low, curve.high], [-1, 1])
    y = (curve.y - curve.y.min()) / np.ptp(curve.y)
    travel = np.concatenate([[0], np.cumsum(np.abs(np.diff(y)))]) + 0.01 * (t + 1)
    moving = np.interp(np.linspace(0, travel[-1], _POINTS + 2)[1:-1], travel, t)
    points = np.sort(np.append(np.cos(np.linspace(0, np.pi, _POINTS)), moving.round(3)))
    bits = {"int8": 8, "uint8": 8, "float16": 11}.get(task.scheme.activations, 14)
    heights = np.interp(points, t, y).round(5)
    return _Problem(tuple(points), tuple(heights), tuple(activations), 2.0**-bits)


@cache
def _table(activations: tuple[str, ...]) -> Floats:
    z = np.linspace(-_REACH, _REACH, _CELLS + 1)
    return np.concatenate([ACTIVATIONS[name](z) for name in activations])


@lru_cache(maxsize=256)
def _search(problem: _Problem, wiring: _Wiring) -> _Fits:
    """Levenberg-Marquardt from the best of many starts, all at once."""
    fits, units = _starts(problem, wiring), len(wiring.reads)
    fits = fits.rows(np.argsort(_solve(fits).loss)[:_REFINED])
    now, damping = _solve(fits), np.full(_REFINED, 1e-2)
    loss, matrix, descent = now.loss, now.normal_matrix, now.descent
    for _ in range(_STEPS):
        diagonal = np.einsum("bii->bi", matrix) * damping[:, None] + 1e-12
        damped = matrix + diagonal[:, :, None] * np.eye(matrix.shape[1])
        step = np.linalg.solve(damped, descent[:, :, None])[:, :, 0]
        slopes, offsets = fits.slopes + step[:, :units], fits.offsets + step[:, units : 2 * units]
        new = _solve(replace(fits, slopes=slopes, offsets=offsets))
        better = new.loss < loss
        fits.slopes[better], fits.offsets[better] = slopes[better], offsets[better]
        loss[better], descent[better] = new.loss[better], new.descent[better]
        matrix[better] = new.normal_matrix[better]
        damping = np.maximum(damping * np.where(better, 0.15, 6), 1e-8)
    order = np.argsort(loss)
    _, first_of_its_kinds = np.unique(fits.kinds[order], axis=0, return_index=True)
    return fits.rows(order[np.sort(first_of_its_kinds)[:_OFFERED]])


def _starts(problem: _Problem, wiring: _Wiring) -> _Fits:
    """Each unit sees a stretch of its curve, 1 to 30 wide, that reaches near to its bend."""
    random, shape = np.random.default_rng(0), (_STARTS, len(wiring.reads))
    kinds = random.integers(len(problem.activations), size=shape)
    fits = _Fits(problem, wiring, kinds, np.zeros(shape), np.zeros(shape))
    for unit, source in enumerate(wiring.reads):
        read = fits.run(np.array(problem.t))[0][source]
        middle, radius = (read.max(1) + read.min(1)) / 2, np.ptp(read, 1) / 2 + 1e-3
        reach = np.exp(random.uniform(np.log(0.5), np.log(15), _STARTS))
        fits.slopes[:, unit] = random.choice([-1, 1], _STARTS) * reach / radius
        position = random.uniform(-1, 1, _STARTS) * (reach + 1)
        fits.offsets[:, unit] = position - fits.slopes[:, unit] * middle
    return fits


def _solve(fits: _Fits) -> _Solution:
    wiring, y = fits.wiring, np.array(fits.problem.y)
    values, gradients = fits.run(np.array(fits.problem.t))
    # Even rounding errors have a variance of a twelfth of a step squared, here for all points.
    variance = len(y) * fits.problem.resolution**2 / 12
    # A chip's table is accurate against the curve's whole height, however little of it is used.
    noises = [variance * np.maximum(_span(each), 1) ** 2 for each in values]

    basis = np.stack([*(values[term] for term in wiring.terms), np.ones_like(values[0])], 1)
    ridge = np.stack([*(noises[term] for term in wiring.terms), np.zeros(len(basis))], 1)
    gram = basis @ basis.mT + ridge[:, :, None] * np.eye(ridge.shape[1])
    weights = np.linalg.solve(gram, (basis @ y)[:, :, None])[:, :, 0]
    residual = y - (weights[:, None] @ basis)[:, 0]
    loss = (residual**2).sum(1) + (ridge * weights**2).sum(1)

    # Backwards: how the result moves with each unit's value, and with its argument.
    by_value = {term: weights[:, [place]] for place, term in enumerate(wiring.terms)}
    by_argument = list(gradients)
    for unit, source in reversed(list(enumerate(wiring.reads))):
        by_argument[unit] = by_value[unit] * gradients[unit]
        slope = fits.slopes[:, [unit]]
        by_value[source] = by_argument[unit] * slope
        noise = variance * _span(slope * values[source] + fits.offsets[:, [unit]]) ** 2
        noise += noises[source] * slope[:, 0] ** 2 * (source >= 0)
        loss += noise * (by_argument[unit] ** 2).mean(1)
    by_slope = [each * values[source] for each, source in zip(by_argument, wiring.reads)]  # noqa: B905
    jacobian = np.concatenate([np.stack(by_slope + by_argument, 1), basis], 1)
    ridge = np.pad(ridge, ((0, 0), (2 * len(by_slope), 0)))
    descent = (jacobian @ residual[:, :, None])[:, :, 0]
    descent[:, 2 * len(by_slope) :] = 0  # The weights are at their best already.
    matrix = jacobian @ jacobian.mT + ridge[:, :, None] * np.eye(ridge.shape[1])
    return _Solution(weights, loss, matrix, descent)


def _span(values: Floats) -> Floats:
    return np.asarray(np.maximum(values.max(1), 0) - np.minimum(values.min(1), 0))


def _in_whole_steps(fits: _Fits, centre: float, step: float) -> _Fits:
    """With the input shifted by whole steps, which is done without rounding."""
    shifts = fits.offsets / fits.slopes - centre
    snapped = (np.rint(shifts / step) * step + centre) * fits.slopes
    return replace(fits, offsets=np.where(np.array(fits.wiring.reads) < 0, snapped, fits.offsets))


def _candidate(fit: _Fits, x: Layer, curve: Curve) -> Candidate:
    centre, radius = (curve.low + curve.high) / 2, (curve.high - curve.low) / 2
    *weights, constant = _solve(fit).weights[0] * np.ptp(curve.y)
    constant += curve.y.min()
    if _runs_away(fit):
        x = apply("Clip", x, curve.low, curve.high)

    layers: list[Layer] = []
    names: list[str] = []
    for unit, source in enumerate(fit.wiring.reads):
        name = fit.problem.activations[fit.kinds[0, unit]]
        slope, offset = fit.slopes[0, unit], fit.offsets[0, unit]
        if source < 0:
            slope, offset = slope / radius, offset - slope * centre / radius
        slope = 1.0 if abs(slope - 1) < _NEGLIGIBLE else slope
        offset = 0.0 if abs(offset) < _NEGLIGIBLE else offset
        layers.append(apply(name, affine(x if source < 0 else layers[source], slope, offset)))
        names.append(name if source < 0 else f"{name} of {names[source]}")
    if fit.wiring.adds_input:
        weights[-1] /= radius
        constant -= weights[-1] * centre
    constant = 0.0 if abs(constant) < _NEGLIGIBLE * np.ptp(curve.y) else constant

    # The first term's weight goes outside the sum, where a Conv may take it in.
    first, *others = [[*layers, x][term] for term in fit.wiring.terms]
    for term, weight in zip(others, weights[1:], strict=True):
        first = apply("Add", first, affine(term, weight / (weights[0] or 1), 0.0))
    strategy = " plus ".join([*names, "a line"][term] for term in fit.wiring.terms)
    return Candidate(f"scaled {strategy}", affine(first, weights[0], constant))


def _runs_away(fit: _Fits) -> bool:
    """Whether, beyond the range, it strays farther than a straight line on from the end would."""
    far = np.array([3.0, 100.0])
    weights = _solve(fit).weights[0]
    for side in (-1, 1):
        values = fit.run(side * np.array([0.99, 1, *far]))[0]
        y = sum(w * values[term][0] for w, term in zip(weights, fit.wiring.terms, strict=False))
        moved = np.asarray(y) - np.asarray(y)[1]
        line = 1.5 * -moved[0] / 0.01 * (far - 1)
        if ((moved[2:] < np.minimum(line, 0) - 1) | (moved[2:] > np.maximum(line, 0) + 1)).any():
            return True
    return False
