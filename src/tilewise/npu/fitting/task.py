"""What is to be approximated, and what a chip with the native op would return."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewise.npu.fitting.curve import Curve, Function, sample, scattered
from tilewise.npu.quantize.calibration import Range
from tilewise.npu.quantize.grids import Floats, Grid, IntegerGrid
from tilewise.npu.quantize.schemes import activation_grid, has_8_bits, quantized_span
from tilewise.npu.quantize.simulation import largest_error
from tilewise.targets.target import Scheme

# A curve is sampled this much more finely than the tolerance.
_SAMPLING = 1 / 32
# How far, in input steps, a jump is kept from a code. A bias is rounded to 1/127 of a step.
_CLEARANCE = 1 / 64
# A narrower ramp would need a weight that float16 cannot hold.
_NARROWEST_IN_FLOAT16 = 2.0**-15
# Knots have this many of float32's 24 bits, and the rest place a value on the ramp between two.
_RAMP_BITS = 15
# Enough to find, to an 8-bit step, where the function stops moving.
_END_PROBES = 257


def default_tolerance(scheme: Scheme) -> float:
    """Two steps at 8 bits, else 0.004, as a fraction of the output's range."""
    return 2 / 255 if has_8_bits(scheme) else 0.004


@dataclass(frozen=True)
class Task:
    """A function on float64 arrays, the ranges that calibration saw, and a scheme.

    `storage` is the float type of the model. Errors and `tolerance` are fractions of `span`.
    """

    function: Function
    input_range: Range
    output_range: Range
    scheme: Scheme
    tolerance: float
    storage: str = "float32"
    values_per_sample: int = 2**20
    # Whether a rewrite for asymmetric weights must hold for symmetric ones, which most tools use.
    portable: bool = True
    # Where the fit must hold, if that is more than calibration saw.
    widened_range: Range | None = None
    # Whether the model sets the output's scale, which calibration would otherwise find anew.
    has_given_scale: bool = False

    @property
    def domain(self) -> Range:
        return self.widened_range or self.input_range

    @cached_property
    def input_grid(self) -> Grid:
        return activation_grid(self.scheme, *self.input_range)

    @cached_property
    def output_grid(self) -> Grid:
        return activation_grid(self.scheme, *self.output_range)

    @cached_property
    def span(self) -> float:
        """The width of the output's quantized range, which includes zero."""
        return quantized_span(self.scheme, *self.output_range)

    @cached_property
    def codes(self) -> Floats:
        """Every value that the quantized input can take."""
        return self.input_grid.values(*self.domain).astype(np.float64)

    def reference(self, x: Floats) -> Floats:
        """The function, with its value at the range's edge where a code lies outside its domain."""
        with np.errstate(all="ignore"):
            y = np.asarray(self.function(x), np.float64)
            if not np.isfinite(y).all():
                y = np.where(np.isfinite(y), y, self.function(np.clip(x, *self.input_range)))
        # What is left are holes, such as sin(x) / x at zero. IntegerGrids turn NaN into zero too.
        return np.where(np.isnan(y), 0.0, y)

    def saturated(self, x: Floats) -> Floats:
        """The function, cut off where the output's range would cut off the native op."""
        return np.clip(self.reference(x), *self._output_limits)

    def unit(self, y: Floats) -> Floats:
        """What the error of a result is a fraction of: the span, or its own size if far beyond."""
        return np.maximum(self.span, np.where(np.abs(y) > self.span, 2 * np.abs(y), 0))

    def native(self, x: Floats, input_grid: Grid | None = None) -> Floats:
        """What a chip with the native op returns."""
        seen = (input_grid or self.input_grid).snap(x).astype(np.float64)
        return self.output_grid.snap(self.saturated(seen)).astype(np.float64)

    @cached_property
    def curve(self) -> Curve:
        """What a rewrite is fitted to: the function over the range and its edge codes."""
        low, high = self._moving_range
        codes = self.codes if has_8_bits(self.scheme) else self.codes[[0, -1]]
        step = self.input_grid.scale if isinstance(self.input_grid, IntegerGrid) else np.inf
        codes = codes[(codes > low - step) & (codes < high + step)]
        inside = self._worth_fitting(np.append(scattered(low, high), np.clip(0.0, low, high)))
        start = self.stored(np.concatenate([inside, codes, self.input_range, [low, high]]))
        return sample(self._clear_of_codes, start, self.sampling_accuracy, self._worth_fitting)

    @property
    def fits_its_types(self) -> bool:
        """Whether float16, if it is in use, holds both ranges."""
        return bool(np.isfinite(self.stored(np.array([self.input_range, self.output_range]))).all())

    def stored(self, x: Floats) -> Floats:
        """The nearest values that the input can hold before any integer quantization."""
        with np.errstate(over="ignore"):
            return x.astype(np.float16 if self._in_float16 else np.float32).astype(np.float64)

    @property
    def sampling_accuracy(self) -> float:
        return _SAMPLING * self.tolerance * self.span

    def calibrates(self, x: Floats, y: Floats) -> np.ndarray:
        """Which points could have been in the calibration data, going by its two ranges."""
        slack = 1e-3 * self.tolerance * self.span
        low, high = self.stored(np.array(self.input_range))
        inside = (x >= low) & (x <= high)
        reached = (y >= self.output_range[0] - slack) & (y <= self.output_range[1] + slack)
        return np.asarray(inside & reached if (inside & reached).any() else np.ones_like(inside))

    @cached_property
    def error_floor(self) -> float:
        """The native op's own largest error against the true function."""
        between = self.codes[:-1] + np.diff(self.codes) * np.array([[0.499], [0.501]])
        x = np.concatenate([scattered(*self.input_range), between.ravel()])
        x = np.clip(x, *self.input_range).astype(self.storage).astype(np.float64)
        return largest_error(self.native(x), self.saturated(x), self.span)

    @cached_property
    def _moving_range(self) -> Range:
        """The domain, less any end on which the output's codes have cut the function off."""
        ends = []
        for inner, outer in zip(self.input_range, self.domain, strict=True):
            x = np.linspace(inner, outer, _END_PROBES)
            y = self.saturated(x)
            moving = np.flatnonzero(np.abs(y - y[-1]) > self.sampling_accuracy)
            ends.append(float(x[moving[-1] + 1]) if moving.size else inner)
        return ends[0], ends[1]

    @cached_property
    def _output_limits(self) -> Range:
        """The function's own extremes, or the quantized range's where it has a pole."""
        low, high = min(self.output_range[0], 0.0), max(self.output_range[1], 0.0)
        y = self.reference(scattered(*self.input_range))
        if y.min() < low - self.span or y.max() > high + self.span:
            return low, high
        if self.widened_range and (
            self.scheme.power_of_two or self.scheme.activations == "float16"
        ):
            # These types hold more than was seen.
            farther = self.reference(scattered(*self.domain))
            farther = farther.clip(*self.output_grid.values(-np.inf, np.inf)[[0, -1]])
            y = np.append(y, farther)
        return min(low, float(y.min())), max(high, float(y.max()))

    @property
    def _in_float16(self) -> bool:
        return "float16" in (self.storage, self.scheme.activations)

    def _worth_fitting(self, x: Floats) -> Floats:
        """Move points to where a ramp between two neighbours is not too steep to be stored."""
        if self._in_float16:
            x = np.rint(x / _NARROWEST_IN_FLOAT16) * _NARROWEST_IN_FLOAT16
        elif has_8_bits(self.scheme):
            fraction, exponent = np.frexp(x)
            x = np.ldexp(np.rint(np.ldexp(fraction, _RAMP_BITS)), exponent - _RAMP_BITS)
        elif isinstance(self.input_grid, IntegerGrid):
            far_from_zero = np.abs(x) > 256 * self.input_grid.scale
            x = np.where(far_from_zero, self.input_grid.snap(x), x)
        # Beyond the range, only an edge code is ever seen.
        return self.stored(np.clip(x, *self.domain))

    def _clear_of_codes(self, x: Floats) -> Floats:
        """The function, with any jump moved off a code, where a rounded bias could cross it.

        Zero is exempt, since a bias of zero is not rounded.
        """
        if not isinstance(self.input_grid, IntegerGrid):
            return self.saturated(x)
        clearance = _CLEARANCE * self.input_grid.scale
        code = self.input_grid.snap(x).astype(np.float64)
        y = self.saturated(x)
        near = np.flatnonzero((np.abs(x - code) < clearance) & (code != 0))
        below, at, above = (self.saturated(code[near] + side * clearance) for side in (-1, 0, 1))
        jumps = np.abs(above - 2 * at + below) > self.tolerance * self.span
        y[near[jumps]] = at[jumps]
        return y
