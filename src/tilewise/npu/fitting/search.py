"""Find the cheapest approximation that meets the tolerance."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tilewise.npu.fitting.activations import activation_networks
from tilewise.npu.fitting.approximation import Approximation, try_candidate, within
from tilewise.npu.fitting.curve import Curve
from tilewise.npu.fitting.network import ACTIVATIONS, INPUT, Candidate, Layer
from tilewise.npu.fitting.periodic import RangeReduction, range_reductions
from tilewise.npu.fitting.ramps import clip_ramps, polylines, staircases, zoned_ramps
from tilewise.npu.fitting.smooth import polynomials, sigmoid_sums
from tilewise.npu.fitting.task import Task
from tilewise.npu.quantize.schemes import has_8_bits

# A toolchain never rounds quite as the simulation does. So the cost is weighed by this power of
# the tightness, which makes an error right at the tolerance count six times over. Only so much of
# a cost is weighed, since a little room is not worth hundreds of ramps.
_TIGHTNESS_POWER, _WEIGHED_COST = 8, 64
# The same for a rewrite that holds only on the calibrated input scale.
_ONE_GRID_PENALTY = 1.5
_ZONE_SIZES = (2, 4, 12)
# Each rung costs a run of the whole model, so it has at most this much of the RMS error: 4 dB less.
_RUNG = 0.62
# An RMS error of this share of the tolerance is 15 dB under the noise of an 8-bit result.
_PERFECT = 0.025
# Beyond 8 bits, the ladder goes on to this share of the tolerance.
_FINER = 1 / 16
# With no limit on the error, the search starts from this many tolerances. Past the second figure, a
# share of the range, a network has little to do with the function. Past the third in float, its
# error is too regular to hide in the noise of rounding.
_LOOSE, _LOOSEST, _STRAYING = 6, 0.25, 0.05


@dataclass(frozen=True)
class Miss:
    """No candidate met the tolerance. `nearest` is None if none even followed the function."""

    nearest: Approximation | None
    missing_ops: frozenset[str]


def approximate(task: Task, runs: Callable[[str], bool]) -> Approximation | Miss:
    """The best network that uses only ops for which `runs` is true."""
    best: Approximation | None = None
    nearest: Approximation | None = None
    missing_ops: set[str] = set()
    for candidate in _by_cost([*_narrow(task, runs), *_wide(task)], task):
        if best is not None and _rank(best) <= (False, False, candidate.output.cost(task.scheme)):
            break
        missing = {layer.op for layer in candidate.output.network() if not runs(layer.op)}
        missing_ops |= missing
        tried = None if missing else try_candidate(candidate, task)
        if tried is None:
            continue
        if tried.meets_tolerance:
            if best is not None and _rank(best) <= _rank(tried):
                continue
            tried.measure_every_code()
        if tried.meets_tolerance:
            best = min(best or tried, tried, key=_rank)
        else:
            nearest = min(nearest or tried, tried, key=lambda each: each.error)
    if best is None and task.portable and not task.scheme.weights_symmetric:
        return approximate(replace(task, portable=False), runs)
    return best or Miss(nearest, frozenset(missing_ops))


def improving_fits(
    task: Task, runs: Callable[[str], bool], *, any_error: bool
) -> Iterator[Approximation] | Miss:
    """Ever dearer and better networks, each found only when asked for, but for the first.

    With `any_error`, they begin far outside the tolerance, since a model may not notice.
    """
    loose = _loosened(task) if any_error else task
    coarse = _ladder(loose, _narrow(loose, runs), runs, math.inf) if any_error else iter(())
    first = next(coarse, None) or approximate(task, runs)
    if isinstance(first, Miss):
        return first

    def rungs(last: Approximation) -> Iterator[Approximation]:
        yield last
        while not within(last.error, task.tolerance) and (found := next(coarse, None)):
            yield (last := found)
        strict = task if first.task is loose else first.task  # It may have had to be less portable.
        for share in (1.0,) if has_8_bits(task.scheme) else (1.0, _FINER):
            finer = replace(strict, tolerance=share * task.tolerance)
            families = [*_narrow(finer, runs), *_wide(finer)]
            for found in _ladder(finer, families, runs, last.rms_error):
                yield (last := found)

    return rungs(first)


def _loosened(task: Task) -> Task:
    """Folds round the input again, which about doubles the native op's own error."""
    loose = max(_LOOSE * task.tolerance, min(3 * task.error_floor, _LOOSEST))
    return replace(task, tolerance=loose)


def _ladder(
    task: Task, families: list[Iterator[Candidate]], runs: Callable[[str], bool], rms: float
) -> Iterator[Approximation]:
    """Networks within the tolerance, each much better than the last; then the best that is left."""
    best: Approximation | None = None
    for candidate in _by_cost(families, task):
        if rms < _PERFECT * task.tolerance:
            return
        if not all(runs(layer.op) for layer in candidate.output.network()):
            continue
        tried = try_candidate(candidate, task, rms=best.rms_error if best else rms)
        if (
            tried is None
            or tried.needs_fusion
            or tried.rms_error >= (best.rms_error if best else rms)
        ):
            continue
        tried.measure_every_code()
        if tried.meets_tolerance and within(tried.float_error, min(task.tolerance, _STRAYING)):
            best = tried
            if tried.rms_error < _RUNG * rms:
                best, rms = None, tried.rms_error
                yield tried
    if best is not None:
        yield best


def most_accurate(task: Task, runs: Callable[[str], bool]) -> Approximation | Miss:
    """For a tensor so small that ramps cost nothing: of those that hold, the least RMS error."""
    if not (_can_fit(task) and runs("Conv") and runs("Clip")):
        return approximate(task, runs)
    fits = polylines(task.curve, task)
    found = (try_candidate(each, task) for each in clip_ramps(INPUT, fits, task))
    good = [each for each in found if each and each.meets_tolerance and not each.needs_fusion]
    if not good:
        return approximate(task, runs)
    best = min(good, key=lambda each: each.rms_error)
    best.measure_every_code()
    return best if best.meets_tolerance else approximate(task, runs)


def _rank(tried: Approximation) -> tuple[bool, bool, float]:
    """Right between the codes comes first, then right with or without fusion, then cheap."""
    task = tried.task
    strays = not within(tried.float_error, task.tolerance)
    cost, penalty = tried.output.cost(task.scheme), max(1.0, tried.tightness) ** _TIGHTNESS_POWER
    weight = cost + min(cost, _WEIGHED_COST) * (penalty - 1)
    if not within(tried.regridded_error, task.tolerance):
        weight *= _ONE_GRID_PENALTY
    return strays, tried.needs_fusion, weight


def _can_fit(task: Task) -> bool:
    return task.fits_its_types and task.curve.resolved and len(task.curve.x) >= 2


def _by_cost(families: list[Iterator[Candidate]], task: Task) -> Iterator[Candidate]:
    """Each family is in about rising order of cost, and makes a candidate only when reached."""
    return heapq.merge(*families, key=lambda it: it.output.cost(task.scheme))


def _narrow(task: Task, runs: Callable[[str], bool]) -> list[Iterator[Candidate]]:
    """The families that keep to one value for each element, but for a triangle wave."""
    rough = task.scheme.rough_curves
    activations = [name for name in ACTIVATIONS if runs(name) and name.lower() not in rough]
    if "Tanh" in activations and "Sigmoid" in activations:
        activations.remove("Sigmoid")  # It is the same curve.

    def shapes(x: Layer, curve: Curve) -> list[Iterator[Candidate]]:
        return [activation_networks(x, curve, task, activations), polynomials(x, curve, task)]

    return _direct_and_reduced(task, shapes)


def _wide(task: Task) -> list[Iterator[Candidate]]:
    def shapes(x: Layer, curve: Curve) -> list[Iterator[Candidate]]:
        fits = polylines(curve, task)
        zoned = [
            zoned_ramps(x, fits, task, size=size, recentred=recentred)
            for size in _ZONE_SIZES
            for recentred in (False, True)
        ]
        smooth = [] if "sigmoid" in task.scheme.rough_curves else [sigmoid_sums(x, curve, task)]
        return [clip_ramps(x, fits, task), *smooth, *zoned]

    stairs = [staircases(task, curved=curved) for curved in (False, True) if _can_fit(task)]
    return [*_direct_and_reduced(task, shapes), *stairs]


def _direct_and_reduced(
    task: Task, shapes: Callable[[Layer, Curve], list[Iterator[Candidate]]]
) -> list[Iterator[Candidate]]:
    if not _can_fit(task):
        return []
    families = shapes(INPUT, task.curve)
    for reduction in range_reductions(task):
        families += [_after(reduction, it) for it in shapes(reduction.argument, reduction.curve)]
    return families


def _after(reduction: RangeReduction, candidates: Iterator[Candidate]) -> Iterator[Candidate]:
    for candidate in candidates:
        yield Candidate(f"{reduction.name}, then {candidate.strategy}", candidate.output)
