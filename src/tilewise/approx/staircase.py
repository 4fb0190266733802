"""Ramps from each 8-bit input code to the next.

At a code, every ramp is exactly 0 or 1, and stays so when the first Conv is rounded before its
Clip. So on the calibrated grid these hold whether or not the two are fused.
"""

from collections.abc import Iterator

import numpy as np

from tilewise.approx.curve import Curve
from tilewise.approx.layers import INPUT, Candidate, apply, weighted_sum
from tilewise.approx.ramps import MAX_RAMPS, away_from, bank
from tilewise.approx.rounding import has_8_bits
from tilewise.approx.task import Task

# Of the weights, as fractions of the tolerance.
_RESOLUTIONS = (1.0, 0.5, 0.25, 0.12)


def staircases(task: Task, *, curved: bool) -> Iterator[Candidate]:
    """Straight between the codes, or `curved`: bent through the function's midway values.

    The bend is a sum of r * (1 - r) over the ramps r, which vanishes at every code.
    """
    if not has_8_bits(task.scheme) or len(task.codes) < 2:
        return
    # The range can end up to half a step beyond its last code.
    (low, high), step = task.input_range, task.codes[1] - task.codes[0]
    before = [task.codes[0] - step] if low < task.codes[0] - step / 100 else []
    after = [task.codes[-1] + step] if high > task.codes[-1] + step / 100 else []
    x = np.concatenate([before, task.codes, after])
    knots = Curve(x, task.saturated(x))
    midway = task.saturated((knots.x[:-1] + knots.x[1:]) / 2)
    bends = 4 * midway - 2 * (knots.y[:-1] + knots.y[1:])
    # Mirroring half of the ramps narrows the first Conv's range from 2 input steps to 1.5.
    falling = away_from(knots, (knots.low + knots.high) / 2)
    for fraction in _RESOLUTIONS:
        resolution = fraction * task.tolerance * task.span
        stairs = bank(INPUT, knots, falling, task, resolution, keep_flat=curved)
        ramps = stairs.ramps
        if ramps.width > MAX_RAMPS:
            return
        if not curved:
            yield Candidate(f"staircase of {ramps.width} steps", stairs.output)
            continue
        shares = (bends / np.bincount(stairs.segments))[stairs.segments]
        bumps = apply("Sub", ramps, apply("Mul", ramps, ramps))
        output = apply("Add", stairs.output, weighted_sum(bumps, shares, 0.0))
        yield Candidate(f"curved staircase of {ramps.width} steps", output)
