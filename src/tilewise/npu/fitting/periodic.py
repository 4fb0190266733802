"""Reduce a function that mirrors itself, at zero or at even intervals, to one rise or fall."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tilewise.npu.fitting.curve import Curve, sample, scattered
from tilewise.npu.fitting.network import INPUT, Layer, apply, shift, spread, weighted_sum
from tilewise.npu.fitting.ramps import MAX_RAMPS
from tilewise.npu.fitting.task import Task

# The function counts as flat within this fraction of the tolerance of an extreme.
_FLAT = 0.2


@dataclass(frozen=True)
class RangeReduction:
    """A reduced argument, and the function of it that is left to approximate."""

    name: str
    argument: Layer
    curve: Curve


@dataclass(frozen=True)
class _Mirrors:
    """The function is even about first + k * spacing, for every whole k."""

    first: float
    spacing: float

    def at(self, index: int) -> float:
        return self.first + index * self.spacing

    def position(self, x: float) -> float:
        return (x - self.first) / self.spacing


@lru_cache(maxsize=1)  # The narrow families ask, and then the wide ones.
def range_reductions(task: Task) -> tuple[RangeReduction, ...]:
    """The ways to fold the task's range, if its function is found to allow that."""
    return tuple(_reductions(task))


def _reductions(task: Task) -> Iterator[RangeReduction]:
    curve = task.curve
    if curve.low < 0 < curve.high and _is_even(task):
        reach = scattered(0.0, max(-curve.low, curve.high))
        sign = 1 if curve.high > -curve.low else -1
        half = sample(lambda t: task.saturated(sign * t), reach, task.sampling_accuracy)
        if half.resolved and len(half.turning_points()) < 2:
            yield RangeReduction("1 fold by Abs", apply("Abs", INPUT), half)
    mirrors = _find_mirrors(task)
    if mirrors is not None:
        yield _fold_by_abs(task, mirrors)
        if mirrors.position(task.curve.high) - mirrors.position(task.curve.low) < MAX_RAMPS - 1:
            yield _triangle_wave(task, mirrors)


def _is_even(task: Task) -> bool:
    x = scattered(0.0, min(-task.curve.low, task.curve.high), 64)
    alike = np.abs(task.saturated(x) - task.saturated(-x)).max() <= task.sampling_accuracy
    return bool(alike and np.ptp(task.saturated(x)) > task.tolerance * task.span)


def _find_mirrors(task: Task) -> _Mirrors | None:
    curve = task.curve
    turns = curve.turning_points()
    if len(turns) < 2 or not curve.resolved:
        return None

    from scipy.optimize import minimize_scalar  # Slow to import, and only fitting needs it.

    def refined(index: int) -> float:
        sign = 1.0 if curve.y[index] < curve.y[index + 1] else -1.0
        near = curve.x[index]  # Searching in offsets keeps the precision far from zero.
        reach = (curve.x[turns[-1]] - curve.x[turns[0]]) / (len(turns) - 1) / 2
        found = minimize_scalar(
            lambda offset: sign * task.reference(np.array([near + offset]))[0],
            bounds=(-reach, reach),
            method="bounded",
            options={"xatol": 1e-7 * reach},
        )
        return float(near + found.x)

    first, last = refined(turns[0]), refined(turns[-1])
    if last <= first or np.ptp(curve.y) < task.tolerance * task.span:
        return None
    mirrors = _Mirrors(first, (last - first) / (len(turns) - 1))
    folded = mirrors.spacing - np.abs((curve.x - first) % (2 * mirrors.spacing) - mirrors.spacing)
    mismatch = np.abs(task.saturated(first + folded) - curve.y).max()
    return mirrors if mismatch < task.tolerance * task.span / 2 else None


def _half_period(task: Task, mirrors: _Mirrors, start: int, length: float) -> Curve:
    """The function from mirror `start` to the next one, over an argument from 0 to `length`."""
    origin, direction = (mirrors.at(1), -1) if start % 2 else (mirrors.first, 1)
    stretch = direction * mirrors.spacing / length
    return sample(
        lambda t: task.saturated(origin + stretch * t),
        scattered(0.0, length, 256),
        task.sampling_accuracy,
    )


def _fold_by_abs(task: Task, mirrors: _Mirrors) -> RangeReduction:
    """Each |u - c| halves the range, and at 8 bits costs half a step of the range before it."""
    low, high = mirrors.position(task.curve.low), mirrors.position(task.curve.high)

    def reach(origin: int) -> int:
        return math.ceil(max(origin - low, high - origin) - 1e-3)

    # A mirror at zero needs no shift, and so no rounding. It is used unless it takes a fold more.
    origin, zero = round((low + high) / 2), round(mirrors.position(0.0))
    at_zero = abs(mirrors.position(0.0) - zero) < 1e-5
    at_zero &= (reach(zero) - 1).bit_length() <= (reach(origin) - 1).bit_length()
    origin = zero if at_zero else origin
    remaining = reach(origin)
    argument, folds = apply("Abs", INPUT if at_zero else shift(INPUT, -mirrors.at(origin))), 1
    while remaining > 1:
        remaining = math.ceil(remaining / 2)
        argument = apply("Abs", shift(argument, -remaining * mirrors.spacing))
        origin, folds = origin + remaining, folds + 1
    name = "1 fold by Abs" if folds == 1 else f"{folds} folds by Abs"
    return RangeReduction(name, argument, _half_period(task, mirrors, origin, mirrors.spacing))


def _triangle_wave(task: Task, mirrors: _Mirrors) -> RangeReduction:
    """One Clip ramp per half period. Mirroring the falling ones makes every weight exactly 1.

    It saturates at the first mirror beyond each end of the range.
    """
    start = math.floor(mirrors.position(task.curve.low) + 1e-3)
    count = math.ceil(mirrors.position(task.curve.high) - 1e-3) - start
    curve = _half_period(task, mirrors, start, 1.0)
    # The ramps rest where the function is flat. Then even sparse data takes the wave to exactly
    # 0 and 1, which gives it the ramps' own scale, and spares it a second rounding.
    flat = _FLAT * task.tolerance * task.span
    first = max(int(np.argmax(np.abs(curve.y - curve.y[0]) > flat)) - 1, 0)
    last = len(curve.x) - 1 - max(int(np.argmax(np.abs(curve.y[::-1] - curve.y[-1]) > flat)) - 1, 0)
    foot, width = curve.x[first], curve.x[last] - curve.x[first]
    y = np.concatenate([curve.y[:1], curve.y[first + 1 : last], curve.y[-1:]])
    moving = Curve((curve.x[first : last + 1] - foot) / width, y)

    falling = np.arange(count) % 2 == 1
    directions = np.where(falling, -1.0, 1.0)
    feet = mirrors.at(start) + (np.arange(count) + falling + directions * foot) * mirrors.spacing
    slopes = directions / (width * mirrors.spacing)
    ramps = apply("Clip", spread(INPUT, slopes, -slopes * feet), 0.0, 1.0)
    argument = weighted_sum(ramps, np.ones(count), -float(falling.sum()))
    return RangeReduction(f"triangle wave of {count} ramps", argument, moving)
