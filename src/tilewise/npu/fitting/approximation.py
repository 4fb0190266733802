"""Measure a candidate under every reading of a scheme that a toolchain might take."""

from dataclasses import dataclass, replace

import numpy as np

from tilewise.npu.fitting.curve import scattered
from tilewise.npu.fitting.network import Candidate, Layer, calibrate, run_float, run_quantized
from tilewise.npu.fitting.task import Task
from tilewise.npu.quantize.calibration import Calibration, Observed
from tilewise.npu.quantize.grids import Floats, Grid
from tilewise.npu.quantize.schemes import activation_grid, has_8_bits
from tilewise.npu.quantize.simulation import largest_error

# An error leaves room up to this fraction of the tolerance.
ROOMY_ERROR = 0.8

# Errors of whole steps come out a few float32 roundings above a tolerance of whole steps.
_ROUNDING_SLACK = 1 + 1e-4
# A rewrite that strays in float, as beside a pole, must still follow this much of the range.
_FOLLOWED = 0.9
# Before the last rounding, the largest and the RMS error that leave room, against the tolerance.
_ROOMY_LARGEST, _ROOMY_RMS = 0.65, 0.22
# A network of curves rounds many tensors in a row. Past one step of the usual two, a toolchain that
# breaks one tie the other way is two codes off.
_ROOMY_LARGEST_OF_CURVES = 0.45
_OTHER_GRID_STRETCH = 1.0137
_DENSE_DATA = 2048


def within(error: float, tolerance: float) -> bool:
    return error <= tolerance * _ROUNDING_SLACK


@dataclass
class Approximation:
    """A candidate with its errors, each a fraction of the output's range.

    `error` is against the native op, over every input code. `unfused_error` is the same if Conv
    is rounded before its Clip, and is None unless the target leaves that open. `regridded_error`
    is for an input calibrated to another scale. `float_error` is against the function, in float.
    `tightness` is above 1 where the errors leave little room for a toolchain's own ways.
    `rms_error` is against the function at each code, before the last rounding.
    """

    strategy: str
    output: Layer
    task: Task
    calibration: Calibration[Layer]
    float_error: float
    error: float = np.inf
    tightness: float = np.inf
    unfused_error: float | None = None
    regridded_error: float = 0.0
    rms_error: float = np.inf

    @property
    def meets_tolerance(self) -> bool:
        return within(self.error, self.task.tolerance)

    @property
    def needs_fusion(self) -> bool:
        """Whether it holds only if a toolchain of unknown habits fuses Conv with Clip."""
        return not within(self.unfused_error or 0.0, self.task.tolerance)

    def on_chip(self, x: Floats) -> Floats:
        """What the chip returns for the rewrite."""
        task, grid = self.task, self.task.input_grid
        scheme = replace(task.scheme, fuses_conv_clip=self._fused)
        return run_quantized(self.output, x, grid, self.calibration, scheme, task.storage)[1]

    def measure(self) -> None:
        """On a sample of the codes. One that misses the tolerance is measured no further."""
        task, fused = self.task, self._fused
        codes = task.codes if has_8_bits(task.scheme) else task.curve.thinned(1024).x
        self.error, self.tightness, self.rms_error = self._errors(codes, fused)
        if not self.meets_tolerance:
            return
        if task.scheme.fuses_conv_clip is None:
            self.unfused_error, tightness, rms = self._errors(codes, fused=False)
            if not self.needs_fusion:
                self.tightness, fused = max(self.tightness, tightness), False
                self.rms_error = max(self.rms_error, rms)
        if task.values_per_sample < _DENSE_DATA:
            error = self._sparsely_calibrated()._errors(codes, fused)[0]
            self.tightness = max(self.tightness, error / task.tolerance)
        self.regridded_error = self._on_another_grid(codes, fused)

    def measure_every_code(self) -> None:
        """At 16 bits this is left until it matters, since all 65,536 take a while."""
        if not has_8_bits(self.task.scheme):
            self.error = self._errors(self.task.codes, self._fused)[0]
            if self.unfused_error is not None and not self.needs_fusion:
                self.unfused_error = self._errors(self.task.codes, fused=False)[0]

    @property
    def _fused(self) -> bool:
        """Unknown fusion is taken to happen."""
        return self.task.scheme.fuses_conv_clip is not False

    def _on_another_grid(self, codes: Floats, fused: bool) -> float:
        task = self.task
        low, high = (_OTHER_GRID_STRETCH * end for end in task.input_range)
        grid = activation_grid(task.scheme, low, high + (high - low) / 600)
        x = np.unique(grid.snap(codes)).astype(np.float64)
        x = x[(x >= task.input_range[0]) & (x <= task.input_range[1])]
        return self._errors(x, fused, grid)[0] if x.size else 0.0

    def _sparsely_calibrated(self) -> "Approximation":
        """Few values can miss the extremes of an inner tensor, which then clips other inputs."""
        task, curve = self.task, self.task.curve
        extremes = np.clip(curve.x[[curve.y.argmin(), curve.y.argmax()]], *task.input_range)
        x = np.append(scattered(*task.input_range, max(task.values_per_sample, 128)), extremes)
        calibration = calibrate(self.output, x, task.storage, np.ones(len(x), bool))[1]
        return replace(self, calibration=calibration)

    def _errors(
        self, x: Floats, fused: bool, grid: Grid | None = None
    ) -> tuple[float, float, float]:
        """The largest error against the native op, the tightness, and the RMS error."""
        task, grid = self.task, grid or self.task.input_grid
        native, true = task.native(x, grid), task.saturated(grid.snap(x).astype(np.float64))
        error, worst, rms, unit = 0.0, 0.0, 0.0, task.unit(true)
        has_ramps = any(layer.op == "Conv" for layer in self.output.network())
        roomy = _ROOMY_LARGEST if has_ramps else _ROOMY_LARGEST_OF_CURVES
        for symmetric in {task.scheme.weights_symmetric, task.portable}:
            scheme = replace(task.scheme, fuses_conv_clip=fused, weights_symmetric=symmetric)
            raw, y = run_quantized(self.output, x, grid, self.calibration, scheme, task.storage)
            if not np.isfinite(y).all():
                return np.inf, np.inf, np.inf
            error = max(error, largest_error(y / unit, native / unit, 1.0))
            own = (raw - true) / unit
            largest, rms = float(np.abs(own).max()), max(rms, float(np.sqrt(np.mean(own**2))))
            worst = max(worst, largest / roomy, rms / _ROOMY_RMS, error / ROOMY_ERROR)
        return error, worst / task.tolerance, rms


def try_candidate(candidate: Candidate, task: Task, rms: float = np.inf) -> Approximation | None:
    """The measured candidate, or None if even in float it strays, or has an error over `rms`."""
    output, curve = candidate.output, task.curve
    even = task.stored(scattered(*task.input_range, 200))
    strays = np.abs(run_float(output, even, task.storage) - task.saturated(even))
    if not np.mean(strays <= task.tolerance * task.span) >= _FOLLOWED:
        return None
    if np.sqrt(np.mean(strays.clip(max=task.tolerance * task.span) ** 2)) > rms * task.span:
        return None
    y, calibration = calibrate(output, curve.x, task.storage, task.calibrates(curve.x, curve.y))
    overflows = not all(seen.all_finite for seen in calibration.values())
    if overflows and task.scheme.activations != "float16":
        return None
    float_error = largest_error(y / task.unit(curve.y), curve.y / task.unit(curve.y), 1.0)
    if task.has_given_scale:
        calibration[output] = Observed(*task.output_range)
    elif not within(float_error, task.tolerance):
        calibration[output] = _least_range(y, task)
    tried = Approximation(candidate.strategy, output, task, calibration, float_error)
    tried.measure()
    return tried


def _least_range(y: Floats, task: Task) -> Observed:
    """The output range that calibration is sure to find for a rewrite that strays in float.

    The data reaches the function's extremes somewhere, but perhaps not where the rewrite does.
    """
    distances = [np.abs(task.curve.y - end) for end in task.output_range]
    at_low, at_high = (y[each <= each.min() + task.sampling_accuracy] for each in distances)
    return Observed(float(at_low.max()), float(at_high.min()))
