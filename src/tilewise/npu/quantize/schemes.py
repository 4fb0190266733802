"""What a quantization scheme does to activations, weights and biases."""

import math
from dataclasses import dataclass

import numpy as np

from tilewise.ir.dtypes import Array
from tilewise.npu.quantize.calibration import Range
from tilewise.npu.quantize.grids import Float16Grid, Floats, Grid, IntegerGrid, code_range
from tilewise.npu.quantize.quantizers import op_rules
from tilewise.targets.target import Scheme

INT32_MAX = 2.0**31 - 1
# Weights that span less are as good as zeros, and their scale would vanish in float32.
_NARROWEST_WEIGHTS = 1e-30
# Where rknn-toolkit2 2.5.0 cuts off the ranges of these curves' inputs.
_FLAT_BEYOND = {"Sigmoid": (-7.0, 7.0), "Tanh": (-3.2, 3.2), "HardSwish": (-3.0, np.inf)}


def has_8_bits(scheme: Scheme) -> bool:
    return scheme.activations in ("uint8", "int8")


def is_integer(scheme: Scheme) -> bool:
    return scheme.activations != "float16"


def element_bytes(scheme: Scheme) -> int:
    return np.dtype(scheme.activations).itemsize


def activation_grid(scheme: Scheme, low: float, high: float) -> Grid:
    """The values that a tensor can take, once it is calibrated to this range."""
    dtype = scheme.activations
    if dtype == "float16":
        return Float16Grid()
    first, last = code_range(dtype)
    if least_range := op_rules(scheme).least_range:
        high = max(high, min(low, 0.0) + least_range)
    if scheme.symmetric:
        largest_code = (last - first) // 2
        scale = max(abs(low), abs(high)) / largest_code or 1.0
        grid = IntegerGrid(scale, last - largest_code, dtype)
    else:
        grid = IntegerGrid.from_range(low, high, dtype)
    if scheme.power_of_two:
        return IntegerGrid(2.0 ** math.ceil(math.log2(grid.scale)), grid.zero_point, dtype)
    return grid


def tensor_grid(scheme: Scheme, seen: Range, producer: str = "", reader: str = "") -> Grid:
    """The grid of a tensor, given the op that gives it and the op that alone reads it."""
    if (fixed := op_rules(scheme).fixed_grids.get((producer, scheme.activations))) is not None:
        return fixed
    if producer in op_rules(scheme).unit_range:
        seen = 0.0, 1.0
    elif scheme.trims_flat_ends and reader in _FLAT_BEYOND:
        seen = tuple(np.clip(seen, *_FLAT_BEYOND[reader]).tolist())
    return activation_grid(scheme, *seen)


def quantized_span(scheme: Scheme, low: float, high: float) -> float:
    """The width of a tensor's quantized range, which errors are a fraction of."""
    grid = activation_grid(scheme, low, high)
    if has_8_bits(scheme) and isinstance(grid, IntegerGrid) and (low or high):
        return 255 * grid.scale
    return (max(high, 0.0) - min(low, 0.0)) or 1.0


def largest_weight_code(scheme: Scheme) -> int | None:
    """The code of the largest weight, if the weights are integers."""
    if scheme.weights == "float16":
        return None
    first, last = code_range(scheme.weights)
    return (last - first) // 2


def largest_fixed_point(scheme: Scheme) -> float:
    """It needs one bit after the point: rknn-toolkit2 crashes on a value that leaves none."""
    code = largest_weight_code(scheme)
    return code // 2 if code and scheme.power_of_two else math.inf


@dataclass(frozen=True)
class WeightGrids:
    """A grid for each channel, or one for all, as arrays that broadcast against the weights."""

    scale: Floats
    zero_point: Array
    lowest_code: int

    def quantize(self, weights: Floats) -> Array:
        codes = np.rint(weights / self.scale.astype(np.result_type(weights, np.float32)))
        codes += self.zero_point
        np.clip(codes, self.lowest_code, np.iinfo(self.zero_point.dtype).max, out=codes)
        return np.asarray(codes, self.zero_point.dtype).reshape(weights.shape)

    def snap(self, weights: Floats) -> Floats:
        return (self.quantize(weights).astype(np.float64) - self.zero_point) * self.scale


def weight_grids(
    weights: Floats, scheme: Scheme, axis: int | None, least_scale: Floats | float = 0.0
) -> WeightGrids:
    """For integer weights whose channels lie along `axis`. `least_scale` may be by channel."""
    weights = np.atleast_1d(weights)
    across = tuple(other for other in range(weights.ndim) if other != axis)
    low = np.minimum(weights.min(across, keepdims=True), 0.0).astype(np.float64)
    high = np.maximum(weights.max(across, keepdims=True), 0.0).astype(np.float64)
    high = np.maximum(high, low + op_rules(scheme).least_range)
    first, last = code_range(scheme.weights)
    if scheme.weights_symmetric:
        first, high = first + 1, np.maximum(-low, high)
        low = -high
    scale = np.where(high - low > _NARROWEST_WEIGHTS, (high - low) / (last - first), 1.0)
    is_by_channel = np.size(least_scale) == scale.size
    scale = np.maximum(
        scale, np.reshape(least_scale, scale.shape) if is_by_channel else np.max(least_scale)
    )
    if scheme.power_of_two:
        scale = 2.0 ** np.ceil(np.log2(scale))
    if scheme.weights_symmetric:
        zero_point = np.full(scale.shape, (first + last) // 2)
    else:
        with np.errstate(invalid="ignore"):
            zero_point = np.nan_to_num(first - np.rint(low / scale))
    return WeightGrids(scale, zero_point.astype(scheme.weights), first)


def bias_codes(bias: Floats, step: Floats) -> Array:
    """`step` is the input's scale times the weights'."""
    return np.clip(np.rint(bias / step), -INT32_MAX, INT32_MAX).astype(np.int32)


def round_convolution(
    weights: Floats, bias: Floats, scheme: Scheme, input_grid: Grid
) -> tuple[Floats, Floats]:
    """The weights (outputs by inputs) and the bias, as the chip holds them."""
    if scheme.weights == "float16":
        return Float16Grid().snap(weights), Float16Grid().snap(bias)
    grids = weight_grids(weights, scheme, 0 if scheme.weights_per_channel else None)
    if not isinstance(input_grid, IntegerGrid):
        return grids.snap(weights), input_grid.snap(bias)
    bias_scale = input_grid.scale * grids.scale[:, 0]
    return grids.snap(weights), bias_codes(bias, bias_scale) * bias_scale
