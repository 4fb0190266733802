"""What a quantization scheme does to activations, weights and biases."""

import math

import numpy as np

from tilewise.quantization.grids import Float16Grid, Floats, Grid, IntegerGrid, code_range
from tilewise.targets.target import Scheme

_INT32_MAX = 2.0**31 - 1


def has_8_bits(scheme: Scheme) -> bool:
    return scheme.activations in ("uint8", "int8")


def element_bytes(scheme: Scheme) -> int:
    return np.dtype(scheme.activations).itemsize


def activation_grid(scheme: Scheme, low: float, high: float) -> Grid:
    """The values that a tensor can take, once it is calibrated to this range."""
    dtype = scheme.activations
    if dtype == "float16":
        return Float16Grid()
    first, last = code_range(dtype)
    if scheme.symmetric:
        largest_code = (last - first) // 2
        scale = max(abs(low), abs(high)) / largest_code or 1.0
        grid = IntegerGrid(scale, last - largest_code, dtype)
    else:
        grid = IntegerGrid.from_range(low, high, dtype)
    if scheme.power_of_two:
        return IntegerGrid(2.0 ** math.ceil(math.log2(grid.scale)), grid.zero_point, dtype)
    return grid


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


def round_convolution(
    weights: Floats, bias: Floats, scheme: Scheme, input_grid: Grid
) -> tuple[Floats, Floats]:
    """The weights (outputs by inputs) and the bias, as the chip holds them."""
    largest_code = largest_weight_code(scheme)
    if largest_code is None:
        return Float16Grid().snap(weights), Float16Grid().snap(bias)

    axis = 1 if scheme.weights_per_channel else None
    low = np.minimum(weights.min(axis, keepdims=True), 0.0)
    high = np.maximum(weights.max(axis, keepdims=True), 0.0)
    if scheme.weights_symmetric:
        codes_across, width = 2 * largest_code, 2 * np.maximum(-low, high)
        low = -width / 2
    else:
        codes_across, width = 2 * largest_code + 1, high - low
    scale = np.where(width > 0, width / codes_across, 1.0)
    if scheme.power_of_two:
        scale = 2.0 ** np.ceil(np.log2(scale))
    first = np.rint(low / scale)
    rounded = np.clip(np.rint(weights / scale), first, first + codes_across) * scale

    if not isinstance(input_grid, IntegerGrid):
        return rounded, input_grid.snap(bias)
    bias_scale = input_grid.scale * scale[:, 0]
    return rounded, np.clip(np.rint(bias / bias_scale), -_INT32_MAX, _INT32_MAX) * bias_scale
