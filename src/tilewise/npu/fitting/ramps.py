"""Polylines as sums of Clip ramps: Conv, Clip(0, 1), Conv.

Each channel crosses from 0 to 1 over one segment, so all channels share one fine scale, and the
sum saturates beyond the last knots.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewise.npu.fitting.curve import Curve, fit_segments
from tilewise.npu.fitting.network import INPUT, Candidate, Layer, apply, shift, spread, weighted_sum
from tilewise.npu.fitting.task import Task
from tilewise.npu.quantize.grids import Floats
from tilewise.npu.quantize.schemes import has_8_bits, largest_fixed_point, largest_weight_code

MAX_RAMPS = 384

# The errors to fit to, as fractions of the tolerance. Rounding takes up the rest.
_FIT_ERRORS = (1.2, 0.85, 0.6, 0.4, 0.25, 0.15, 0.08)
_MAX_ZONES = 24
# A zone is clipped this far outside its knots, so that its ramps saturate in spite of rounding.
_ZONE_MARGIN = 0.02
# Of a staircase's weights, as fractions of the tolerance.
_RESOLUTIONS = (1.0, 0.5, 0.25, 0.12)


@dataclass(frozen=True)
class _Bank:
    """Ramps in channels, the segment that each belongs to, and their weighted sum."""

    ramps: Layer
    segments: np.ndarray
    output: Layer


def _bank(
    x: Layer,
    knots: Curve,
    falling: np.ndarray,
    task: Task,
    resolution: float,
    *,
    keep_flat: bool = False,
) -> _Bank:
    """The polyline through `knots`. A `falling` segment's ramp is mirrored: it goes from 1 to 0.

    Integer weights will hold the knots' values to half of `resolution`, or better.
    """
    first, heights, largest = _on_weight_grid(knots.y, task, resolution)
    tallest = _weight_limits(np.where(falling, -heights, heights), largest, task)
    # A segment taller than the largest weight is shared by several ramps.
    copies = np.maximum(np.ceil(np.abs(heights) / tallest - 1e-9), 1).astype(int)
    segments = np.repeat(np.arange(len(heights)), copies)
    earlier = np.concatenate([np.arange(count) for count in copies])
    shares = np.minimum(np.abs(heights[segments]) - earlier * tallest[segments], tallest[segments])
    shares *= np.sign(heights[segments])
    if shares.any() and not keep_flat:
        segments, shares = segments[shares != 0], shares[shares != 0]

    mirrored = falling[segments]
    steepness = np.minimum(1 / np.diff(knots.x)[segments], largest_fixed_point(task.scheme))
    slopes = np.where(mirrored, -steepness, steepness)
    feet = knots.x[segments + mirrored]
    ramps = apply("Clip", spread(x, slopes, -slopes * feet), 0.0, 1.0)
    weights = np.where(mirrored, -shares, shares)
    return _Bank(ramps, segments, weighted_sum(ramps, weights, first + shares[mirrored].sum()))


def _on_weight_grid(y: Floats, task: Task, resolution: float) -> tuple[float, Floats, float]:
    """The first value, the heights, and the largest weight, which integer weights all hold.

    Rounding the running sum rather than each height keeps the errors from adding up.
    """
    largest_code = largest_weight_code(task.scheme)
    tallest, extent = np.abs(np.diff(y)).max(), np.ptp(y)
    if largest_code is None or not extent:
        return float(y[0]), np.diff(y), float(tallest) or 1.0

    if not task.portable:
        largest_code = 2 * largest_code + 1  # Asymmetric weights of one sign have every code.

    def levels(count: int) -> Floats:
        return np.asarray(np.rint((y - y.min()) * (count / extent)))

    # Some weight must be the largest code, or the toolchain would choose another scale.
    count = max(math.floor((largest_code - 0.5) * extent / tallest), math.ceil(extent / resolution))
    while np.abs(np.diff(levels(count))).max() < largest_code:
        count += 1
    unit = float(extent / count)
    return y.min() + unit * levels(count)[0], unit * np.diff(levels(count)), unit * largest_code


def _weight_limits(weights: Floats, largest: float, task: Task) -> Floats:
    """The largest size for each weight.

    Asymmetric weights from -w to w would put the zero point and both ends on ties, which each
    toolchain breaks its own way. So the negative ones then stop a code short.
    """
    code = largest_weight_code(task.scheme)
    reaches_both_ends = min(weights.max(), -weights.min()) > largest * (1 - 1e-9)
    if code is None or task.scheme.weights_symmetric or not reaches_both_ends:
        return np.full(len(weights), largest)
    return np.where(weights < 0, largest * (code - 1) / code, largest)


def _away_from(knots: Curve, anchor: float) -> np.ndarray:
    """Mirror the segments left of `anchor`, so that every ramp is at rest there."""
    return np.asarray(knots.x[1:] <= anchor)


def polylines(curve: Curve, task: Task) -> list[tuple[Curve, float]]:
    """Ever finer fits, each with the error that it was fitted to."""
    # At a jump on zero only a knot helps: a rounded bias can't place a ramp so near to it.
    beside_zero = np.abs(curve.x) < (curve.high - curve.low) / 255
    steep_at_zero = beside_zero.any() and np.ptp(curve.y[beside_zero]) > 0.2 * task.span
    fits = []
    for fraction in _FIT_ERRORS:
        error = fraction * task.tolerance * task.span
        knots = fit_segments(curve, error, MAX_RAMPS, at_zero=bool(steep_at_zero))
        if knots is None:
            break
        fits.append((knots, error))
    return fits


def clip_ramps(x: Layer, fits: list[tuple[Curve, float]], task: Task) -> Iterator[Candidate]:
    """One bank of ramps, with weights of one sign (which suits asymmetric weights) or not."""
    for knots, error in fits:
        anchor = 0.0 if knots.low < 0 < knots.high else (knots.low + knots.high) / 2
        for falling in (np.diff(knots.y) < 0, _away_from(knots, anchor)):
            ramps = _bank(x, knots, falling, task, error)
            if ramps.ramps.width <= MAX_RAMPS:
                yield Candidate(f"{ramps.ramps.width} Clip ramps", ramps.output)


def zoned_ramps(
    x: Layer, fits: list[tuple[Curve, float]], task: Task, *, size: int, recentred: bool
) -> Iterator[Candidate]:
    """_Banks of up to `size` ramps of like width, each behind a Clip to its own zone.

    A zone's first Conv has a small range and weights of one magnitude, so it needs neither fusion
    with its Clip nor per-channel weights. A quantized range includes zero, so a zone far from
    zero is finer if it is `recentred`.
    """
    for knots, error in fits:
        zones = _zones(knots, size)
        if not 1 < len(zones) <= _MAX_ZONES:
            continue
        # Only the tallest zone carries the constant term, which would widen the others' ranges.
        tallest = max(zones, key=lambda zone: np.ptp(zone.y))
        banks = []
        for zone in zones:
            rest = zone.y[0] if zone.low > tallest.low else zone.y[-1]
            centre = float(np.clip(0.0, zone.low, zone.high)) if recentred else 0.0
            if x is INPUT:
                centre = float(task.input_grid.snap(centre))  # Whole steps move without rounding.
            local = Curve(zone.x - centre, zone.y - (0.0 if zone is tallest else rest))
            margin = _ZONE_MARGIN * (local.high - local.low)
            inside = apply("Clip", shift(x, -centre), local.low - margin, local.high + margin)
            falling = _away_from(local, (local.low + local.high) / 2)
            banks.append(_bank(inside, local, falling, task, error))
        count = sum(each.ramps.width for each in banks)
        output = _total([each.output for each in banks])
        yield Candidate(f"{count} Clip ramps in {len(zones)} zones", output)


def _total(terms: Sequence[Layer]) -> Layer:
    """A balanced sum, so that few partial sums have the full range and its coarse rounding."""
    if len(terms) == 1:
        return terms[0]
    middle = len(terms) // 2
    return apply("Add", _total(terms[:middle]), _total(terms[middle:]))


def _zones(knots: Curve, size: int) -> list[Curve]:
    """Runs of segments that are together at most 1.5 * `size` times as wide as the narrowest."""
    widths = np.diff(knots.x)
    starts = [0]
    for end in range(1, len(widths)):
        run = widths[starts[-1] : end + 1]
        if len(run) > size or run.sum() > 1.5 * size * run.min():
            starts.append(end)
    return [
        Curve(knots.x[start : end + 1], knots.y[start : end + 1])
        for start, end in zip(starts, [*starts[1:], len(widths)], strict=True)
    ]


def staircases(task: Task, *, curved: bool) -> Iterator[Candidate]:
    """Ramps from each 8-bit input code to the next, `curved` to follow the function in between.

    At a code, every ramp is exactly 0 or 1, and stays so when the first Conv is rounded before its
    Clip. So on the calibrated grid these hold whether or not the two are fused.
    """
    if not has_8_bits(task.scheme) or len(task.codes) < 2:
        return
    # The range can end up to half a step beyond its last code.
    (low, high), step = task.input_range, task.codes[1] - task.codes[0]
    before = [task.codes[0] - step] if low < task.codes[0] - step / 100 else []
    after = [task.codes[-1] + step] if high > task.codes[-1] + step / 100 else []
    x = np.concatenate([before, task.codes, after])
    knots = Curve(x, task.saturated(x))
    # Mirroring half of the ramps narrows the first Conv's range from 2 input steps to 1.5.
    falling = _away_from(knots, (knots.low + knots.high) / 2)
    for fraction in _RESOLUTIONS:
        resolution = fraction * task.tolerance * task.span
        stairs = _bank(INPUT, knots, falling, task, resolution, keep_flat=curved)
        ramps = stairs.ramps
        if ramps.width > MAX_RAMPS:
            return
        if curved:
            output = apply("Add", stairs.output, _bends(stairs, knots, falling, task))
            yield Candidate(f"curved staircase of {ramps.width} steps", output)
        else:
            yield Candidate(f"staircase of {ramps.width} steps", stairs.output)


def _bends(stairs: _Bank, knots: Curve, falling: np.ndarray, task: Task) -> Layer:
    """The sum of r (1 - r) (a + b r) over the ramps r, which vanishes at every code.

    With it, each step meets the function at r = 1/3 and r = 2/3 as well.
    """

    def needed(r: float) -> Floats:
        x = knots.x[:-1] + np.where(falling, 1 - r, r) * np.diff(knots.x)
        gaps = (task.saturated(x) - np.interp(x, knots.x, knots.y)) / (r * (1 - r))
        return np.asarray((gaps / np.bincount(stairs.segments))[stairs.segments])

    first, second = needed(1 / 3), needed(2 / 3)
    bumps = apply("Sub", stairs.ramps, apply("Mul", stairs.ramps, stairs.ramps))
    even = weighted_sum(bumps, 2 * first - second, 0.0)
    skewed = weighted_sum(apply("Mul", bumps, stairs.ramps), 3 * (second - first), 0.0)
    return apply("Add", even, skewed)
