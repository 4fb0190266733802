"""Ramps from each 8-bit input code to the next.

At a code, every ramp is exactly 0 or 1, and stays so when the first Conv is rounded before its
Clip. So on the calibrated grid these hold whether or not the two are fused.
"""

from collections.abc import Iterator

import numpy as np

from tilewise.npu.fitting.curve import Curve
from tilewise.npu.fitting.layers import INPUT, Candidate, Layer, apply, weighted_sum
from tilewise.npu.fitting.ramps import MAX_RAMPS, Bank, away_from, bank
from tilewise.npu.fitting.task import Task
from tilewise.quantization.schemes import Floats, has_8_bits

# Of the weights, as fractions of the tolerance.
_RESOLUTIONS = (1.0, 0.5, 0.25, 0.12)


def staircases(task: Task, *, curved: bool) -> Iterator[Candidate]:
    """Straight between the codes, or `curved` to follow the function there too."""
    if not has_8_bits(task.scheme) or len(task.codes) < 2:
        return
    # The range can end up to half a step beyond its last code.
    (low, high), step = task.input_range, task.codes[1] - task.codes[0]
    before = [task.codes[0] - step] if low < task.codes[0] - step / 100 else []
    after = [task.codes[-1] + step] if high > task.codes[-1] + step / 100 else []
    x = np.concatenate([before, task.codes, after])
    knots = Curve(x, task.saturated(x))
    # Mirroring half of the ramps narrows the first Conv's range from 2 input steps to 1.5.
    falling = away_from(knots, (knots.low + knots.high) / 2)
    for fraction in _RESOLUTIONS:
        resolution = fraction * task.tolerance * task.span
        stairs = bank(INPUT, knots, falling, task, resolution, keep_flat=curved)
        ramps = stairs.ramps
        if ramps.width > MAX_RAMPS:
            return
        if curved:
            output = apply("Add", stairs.output, _bends(stairs, knots, falling, task))
            yield Candidate(f"curved staircase of {ramps.width} steps", output)
        else:
            yield Candidate(f"staircase of {ramps.width} steps", stairs.output)


def _bends(stairs: Bank, knots: Curve, falling: np.ndarray, task: Task) -> Layer:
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
