"""Find the cheapest approximation that meets the tolerance."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tilewise.npu.fitting.approximation import Approximation, try_candidate, within
from tilewise.npu.fitting.curve import Curve
from tilewise.npu.fitting.network import INPUT, Candidate, Layer
from tilewise.npu.fitting.periodic import RangeReduction, range_reductions
from tilewise.npu.fitting.ramps import clip_ramps, polylines, staircases, zoned_ramps
from tilewise.npu.fitting.smooth import polynomials, sigmoid_sums
from tilewise.npu.fitting.task import Task

# A toolchain never rounds quite as the simulation does. So the cost is weighed by this power of
# the tightness, which makes an error right at the tolerance count six times over.
_TIGHTNESS_POWER = 8
# The same for a rewrite that holds only on the calibrated input scale.
_ONE_GRID_PENALTY = 1.5
_ZONE_SIZES = (2, 4, 12)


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
    for candidate in heapq.merge(*_families(task), key=lambda it: it.output.cost(task.scheme)):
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


def _rank(tried: Approximation) -> tuple[bool, bool, float]:
    """Right between the codes comes first, then right with or without fusion, then cheap."""
    task = tried.task
    strays = not within(tried.float_error, task.tolerance)
    weight = tried.output.cost(task.scheme) * max(1.0, tried.tightness) ** _TIGHTNESS_POWER
    if not within(tried.regridded_error, task.tolerance):
        weight *= _ONE_GRID_PENALTY
    return strays, tried.needs_fusion, weight


def _families(task: Task) -> list[Iterator[Candidate]]:
    """Streams of candidates, each in about rising order of cost, and made only when reached."""
    if not task.fits_its_types or not task.curve.resolved or len(task.curve.x) < 2:
        return []
    families = _shapes(INPUT, task.curve, task)
    for reduction in range_reductions(task):
        shapes = _shapes(reduction.argument, reduction.curve, task)
        families += [_after(reduction, shape) for shape in shapes]
    return [*families, staircases(task, curved=False), staircases(task, curved=True)]


def _shapes(x: Layer, curve: Curve, task: Task) -> list[Iterator[Candidate]]:
    fits = polylines(curve, task)
    zoned = [
        zoned_ramps(x, fits, task, size=size, recentred=recentred)
        for size in _ZONE_SIZES
        for recentred in (False, True)
    ]
    smooth = [polynomials(x, curve, task), sigmoid_sums(x, curve, task)]
    return [clip_ramps(x, fits, task), *smooth, *zoned]


def _after(reduction: RangeReduction, candidates: Iterator[Candidate]) -> Iterator[Candidate]:
    for candidate in candidates:
        yield Candidate(f"{reduction.name}, then {candidate.strategy}", candidate.output)
