"""Measure a candidate under every reading of a scheme that a toolchain might take."""

from dataclasses import dataclass, replace

import numpy as np

from tilewise.npu.fitting.cost import Cost, cost_of
from tilewise.npu.fitting.curve import scattered
from tilewise.npu.fitting.layers import Candidate, Layer
from tilewise.npu.fitting.simulate import Ranges, run_float, run_quantized
from tilewise.npu.fitting.task import Task
from tilewise.quantization.schemes import Floats, Grid, activation_grid, has_8_bits

# An error leaves room up to this fraction of the tolerance.
ROOMY_ERROR = 0.8

# Errors of whole steps come out a few float32 roundings above a tolerance of whole steps.
_ROUNDING_SLACK = 1 + 1e-4
# A rewrite that strays in float, as beside a pole, must still follow this much of the range.
_FOLLOWED = 0.9
# Before the last rounding, the largest and the RMS error that leave room, against the tolerance.
_ROOMY_LARGEST, _ROOMY_RMS = 0.65, 0.22
_OTHER_GRID_STRETCH = 1.0137
_DENSE_DATA = 2048


@dataclass(frozen=True)
class Approximation:
    """A candidate with its errors, each a fraction of the output's range.

    `error` is against the native op, over every input code. `unfused_error` is the same if Conv
    is rounded before its Clip, and is None unless the target leaves that open. `regridded_error`
    is for an input calibrated to another scale. `float_error` is against the function, in float.
    `tightness` is above 1 where the errors leave little room for a toolchain's own ways.
    """

    strategy: str
    output: Layer
    ranges: Ranges
    cost: Cost
    error: float
    float_error: float
    tightness: float
    unfused_error: float | None = None
    regridded_error: float = 0.0


def within(error: float, tolerance: float) -> bool:
    return error <= tolerance * _ROUNDING_SLACK


def try_candidate(candidate: Candidate, task: Task) -> Approximation | None:
    """The measured candidate, or None if it does not follow the function even in float.

    One that misses the tolerance is measured no further than that.
    """
    output, curve = candidate.output, task.curve
    even = task.stored(scattered(*task.input_range, 200))
    strays = np.abs(run_float(output, even, task.storage)[0] - task.saturated(even))
    if not np.mean(strays <= task.tolerance * task.span) >= _FOLLOWED:
        return None
    y, ranges = run_float(output, curve.x, task.storage, task.calibrates(curve.x, curve.y))
    if task.scheme.activations != "float16" and not np.isfinite(list(ranges.values())).all():
        return None
    float_error = float(np.abs(y - curve.y).max() / task.span)
    if not within(float_error, task.tolerance):
        ranges = {**ranges, output: _least_range(y, task)}

    codes, grid = _some_codes(task), task.input_grid
    fused = task.scheme.fuses_conv_clip is not False
    error, tightness = _errors(output, codes, grid, ranges, fused, task)
    cost = cost_of(output, task.scheme)
    tried = Approximation(candidate.strategy, output, ranges, cost, error, float_error, tightness)
    if not within(error, task.tolerance):
        return tried
    if task.scheme.fuses_conv_clip is None:
        unfused_error, unfused_tightness = _errors(output, codes, grid, ranges, False, task)
        tried = replace(tried, unfused_error=unfused_error)
        if within(unfused_error, task.tolerance):
            tightness, fused = max(tightness, unfused_tightness), False
    if task.values_per_sample < _DENSE_DATA:
        tightness = max(tightness, _after_sparse_calibration(output, fused, task) / task.tolerance)
    regridded_error = _on_another_grid(output, ranges, fused, task)
    return replace(tried, tightness=tightness, regridded_error=regridded_error)


def on_every_code(tried: Approximation, task: Task) -> Approximation:
    """At 16 bits a first try is on a sample of the codes, since all 65,536 take a while."""
    if has_8_bits(task.scheme):
        return tried

    def error(fused: bool) -> float:
        return _errors(tried.output, task.codes, task.input_grid, tried.ranges, fused, task)[0]

    unfused = tried.unfused_error
    if unfused is not None and within(unfused, task.tolerance):
        unfused = error(fused=False)
    fused = task.scheme.fuses_conv_clip is not False
    return replace(tried, error=error(fused), unfused_error=unfused)


def on_chip(approximation: Approximation, task: Task, x: Floats) -> Floats:
    """What the chip returns for the rewrite. Unknown fusion is taken to happen."""
    scheme = replace(task.scheme, fuses_conv_clip=task.scheme.fuses_conv_clip is not False)
    output, ranges = approximation.output, approximation.ranges
    return run_quantized(output, x, task.input_grid, ranges, scheme, task.storage)[1]


def _some_codes(task: Task) -> Floats:
    return task.codes if has_8_bits(task.scheme) else task.curve.thinned(1024).x


def _on_another_grid(output: Layer, ranges: Ranges, fused: bool, task: Task) -> float:
    low, high = (_OTHER_GRID_STRETCH * end for end in task.input_range)
    grid = activation_grid(task.scheme, low, high + (high - low) / 600)
    x = np.unique(grid.snap(_some_codes(task))).astype(np.float64)
    x = x[(x >= task.input_range[0]) & (x <= task.input_range[1])]
    return _errors(output, x, grid, ranges, fused, task)[0] if x.size else 0.0


def _after_sparse_calibration(output: Layer, fused: bool, task: Task) -> float:
    """Few values can miss the extremes of an inner tensor, which then clips other inputs."""
    curve = task.curve
    extremes = np.clip(curve.x[[curve.y.argmin(), curve.y.argmax()]], *task.input_range)
    x = np.append(scattered(*task.input_range, max(task.values_per_sample, 128)), extremes)
    ranges = run_float(output, x, task.storage)[1]
    return _errors(output, _some_codes(task), task.input_grid, ranges, fused, task)[0]


def _errors(
    output: Layer, x: Floats, grid: Grid, ranges: Ranges, fused: bool, task: Task
) -> tuple[float, float]:
    """The largest error against the native op, and the tightness."""
    native, true = task.native(x, grid), task.saturated(grid.snap(x).astype(np.float64))
    error, tightness = 0.0, 0.0
    for symmetric in {task.scheme.weights_symmetric, task.portable}:
        scheme = replace(task.scheme, fuses_conv_clip=fused, weights_symmetric=symmetric)
        unrounded, rounded = run_quantized(output, x, grid, ranges, scheme, task.storage)
        if not np.isfinite(rounded).all():
            return np.inf, np.inf
        error = max(error, float(np.abs(rounded - native).max() / task.span))
        own = (unrounded - true) / task.span
        largest, rms = float(np.abs(own).max()), float(np.sqrt(np.mean(own**2)))
        tightness = max(tightness, largest / _ROOMY_LARGEST, rms / _ROOMY_RMS, error / ROOMY_ERROR)
    return error, tightness / task.tolerance


def _least_range(y: Floats, task: Task) -> tuple[float, float]:
    """The output range that calibration is sure to find for a rewrite that strays in float.

    The data reaches the function's extremes somewhere, but perhaps not where the rewrite does.
    """
    distances = [np.abs(task.curve.y - end) for end in task.output_range]
    at_low, at_high = (y[each <= each.min() + task.sampling_accuracy] for each in distances)
    return float(at_low.max()), float(at_high.min())
