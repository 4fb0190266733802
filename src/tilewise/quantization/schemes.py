"""What a quantization scheme does to activations, weights and biases."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewise.quantization.quantizer import Quantizer, code_range
from tilewise.targets.target import Scheme

Floats: TypeAlias = NDArray[np.floating[Any]]

_INT32_MAX = 2.0**31 - 1


@dataclass(frozen=True)
class Float16Grid:
    """The values of float16, which need no calibration."""

    def snap(self, values: ArrayLike) -> NDArray[np.float32]:
        with np.errstate(over="ignore"):
            return np.asarray(values).astype(np.float16).astype(np.float32)


Grid: TypeAlias = Quantizer | Float16Grid


def has_8_bits(scheme: Scheme) -> bool:
    return scheme.activations in ("uint8", "int8")


def activation_grid(scheme: Scheme, low: float, high: float) -> Grid:
    """The values that a tensor can take, once it is calibrated to this range."""
    dtype = scheme.activations
    if dtype == "float16":
        return Float16Grid()
    first, last = code_range(dtype)
    if scheme.symmetric:
        largest_code = (last - first) // 2
        scale = max(abs(low), abs(high)) / largest_code or 1.0
        grid = Quantizer(scale, last - largest_code, dtype)
    else:
        grid = Quantizer.from_range(low, high, dtype)
    if scheme.power_of_two:
        return Quantizer(2.0 ** math.ceil(math.log2(grid.scale)), grid.zero_point, dtype)
    return grid


def grid_values(grid: Grid, low: float, high: float) -> NDArray[np.float32]:
    """In order, every value of the grid that an input between `low` and `high` rounds to."""
    if isinstance(grid, Quantizer):
        first, last = grid.quantize([low, high]).tolist()
        return grid.dequantize(np.arange(first, last + 1))
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    lowest, highest = grid.snap([low, high])
    values = values[np.isfinite(values) & (values >= lowest) & (values <= highest)]
    if lowest <= 0 <= highest:
        # No float16 weight is steep enough to tell a subnormal from the zero beside it.
        values = values[(values == 0) | (np.abs(values) >= np.finfo(np.float16).smallest_normal)]
    return np.unique(values)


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

    if isinstance(input_grid, Float16Grid):
        return rounded, input_grid.snap(bias)
    bias_scale = input_grid.scale * scale[:, 0]
    return rounded, np.clip(np.rint(bias / bias_scale), -_INT32_MAX, _INT32_MAX) * bias_scale
