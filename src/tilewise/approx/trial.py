"""Measure a candidate under every reading of a scheme that a toolchain might take."""

from dataclasses import dataclass, replace

import numpy as np

from tilewise.approx.cost import Cost, cost_of
from tilewise.approx.curve import scattered
from tilewise.approx.layers import Candidate, Layer
from tilewise.approx.rounding import Floats, Grid, activation_grid, has_8_bits
from tilewise.approx.simulate import Ranges, run_float, run_quantized
from tilewise.approx.task import Task
from tilewise.targets.target import Scheme

# An error leaves room up to this fraction of the tolerance.
ROOMY_ERROR = 0.8

# Errors of whole steps come out a few float32 roundings above a tolerance of whole steps.
_ROUNDING_SLACK = 1 + 1e-4
# A rewrite that strays in float, as beside a pole, must still follow this much of the range.
_FOLLOWED = 0.9
# Before the last rounding, the largest and the RMS error that leave room, against the tolerance.
_ROOMY_LARGEST, _ROOMY_RMS = 0.65, 0.22
_OTHER_GRID_STRETCH = 1.0137


@dataclass(frozen=True)
class Approximation:
    """A candidate with its errors, each a fraction of the output's range.

    `error` is against the native op, over every input code. `unfused_error` is the same if Conv
    is rounded before its Clip, and is None unless the target leaves that open. `regridded_error`
    is for an input calibrated to another scale. `float_error` is against the function, in float.
    """

    strategy: str
    output: Layer
    cost: Cost
    error: float
    unfused_error: float | None
    regridded_error: float
    float_error: float
    has_room: bool
    ranges: Ranges


def within(error: float, tolerance: float) -> bool:
    return error <= tolerance * _ROUNDING_SLACK


def try_candidate(candidate: Candidate, task: Task) -> Approximation | None:
    """The measured candidate, or None if it does not follow the function even in float."""
    output, curve = candidate.output, task.curve
    even = task.stored(scattered(*task.input_range, 200))
    strays = np.abs(run_float(output, even, task.storage, slice(0))[0] - task.saturated(even))
    if not np.mean(strays <= task.tolerance * task.span) >= _FOLLOWED:
        return None
    y, ranges = run_float(output, curve.x, task.storage, task.calibrates(curve.x, curve.y))
    if task.scheme.activations != "float16" and not np.isfinite(list(ranges.values())).all():
        return None

    def errors(x: Floats, grid: Grid, fused: bool) -> tuple[float, bool]:
        results = [
            _errors(output, x, grid, ranges, reading, task)
            for reading in _readings(task.scheme, fused)
        ]
        return max(error for error, _ in results), all(room for _, room in results)

    fusion = task.scheme.fuses_conv_clip
    fused = fusion is not False
    # 65,536 codes take a while, so a sample of them goes first.
    some = task.codes if has_8_bits(task.scheme) else curve.thinned(2048).x
    error, has_room = errors(some, task.input_grid, fused)
    if some is not task.codes and within(error, task.tolerance):
        error = errors(task.codes, task.input_grid, fused)[0]

    unfused_error, regridded_error = None, error
    if fusion is None:
        unfused_error, has_room_unfused = errors(some, task.input_grid, False)
        if within(unfused_error, task.tolerance):
            has_room &= has_room_unfused
            fused = False  # The harder case, for the other grid below.
            if some is not task.codes:
                unfused_error = errors(task.codes, task.input_grid, False)[0]
    if within(error, task.tolerance):
        low, high = (_OTHER_GRID_STRETCH * end for end in task.input_range)
        other_grid = activation_grid(task.scheme, low, high + (high - low) / 600)
        x = np.unique(other_grid.snap(some)).astype(np.float64)
        x = x[(x >= task.input_range[0]) & (x <= task.input_range[1])]
        regridded_error = errors(x, other_grid, fused)[0] if x.size else error
    return Approximation(
        strategy=candidate.strategy,
        output=output,
        cost=cost_of(output, task.scheme),
        error=error,
        unfused_error=unfused_error,
        regridded_error=regridded_error,
        float_error=float(np.abs(y - curve.y).max() / task.span),
        has_room=has_room,
        ranges=ranges,
    )


def on_chip(approximation: Approximation, task: Task, x: Floats) -> Floats:
    """What the chip returns for the rewrite. Unknown fusion is taken to happen."""
    scheme = replace(task.scheme, fuses_conv_clip=task.scheme.fuses_conv_clip is not False)
    output, ranges = approximation.output, approximation.ranges
    return run_quantized(output, x, task.input_grid, ranges, scheme, task.storage)[1]


def _readings(scheme: Scheme, fused: bool) -> list[Scheme]:
    """A rewrite for asymmetric weights must hold for symmetric ones too, which most tools use."""
    symmetries = {scheme.weights_symmetric, True}
    return [replace(scheme, fuses_conv_clip=fused, weights_symmetric=each) for each in symmetries]


def _errors(
    output: Layer, x: Floats, grid: Grid, ranges: Ranges, scheme: Scheme, task: Task
) -> tuple[float, bool]:
    """The largest error against the native op, and whether it leaves room."""
    unrounded, rounded = run_quantized(output, x, grid, ranges, scheme, task.storage)
    if not np.isfinite(rounded).all():
        return np.inf, False
    error = np.abs(rounded - task.native(x, grid)).max() / task.span
    own = (unrounded - task.saturated(grid.snap(x).astype(np.float64))) / task.span
    has_room = (
        np.abs(own).max() <= _ROOMY_LARGEST * task.tolerance
        and np.sqrt(np.mean(own**2)) <= _ROOMY_RMS * task.tolerance
        and error <= ROOMY_ERROR * task.tolerance
    )
    return float(error), bool(has_room)
