"""Per-tensor min-max quantization, as edge NPUs apply it to activations."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewise._errors import BadValueError

INTEGER_TYPES = ("uint8", "int8", "uint16", "int16")

_SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)


@functools.cache
def code_range(dtype: str) -> tuple[int, int]:
    """The lowest and the highest code of a quantized type."""
    if dtype not in INTEGER_TYPES:
        raise BadValueError(f"Can't quantize to {dtype}. Use one of: {', '.join(INTEGER_TYPES)}.")
    limits = np.iinfo(dtype)
    return limits.min, limits.max


@dataclass(frozen=True)
class Quantizer:
    """The grid of values (code - zero_point) * scale, for every code of `dtype`."""

    scale: float
    zero_point: int
    dtype: str

    @classmethod
    def from_range(cls, low: float, high: float, dtype: str) -> Self:
        """The asymmetric grid that spans `low` to `high`, widened to include zero."""
        first, last = code_range(dtype)
        if not (math.isfinite(low) and math.isfinite(high)):
            raise BadValueError(f"Can't quantize the range {low} to {high}: it must be finite.")
        # In float64, because the zero point can land within 1e-5 of a tie.
        low, high = min(float(low), 0.0), max(float(high), 0.0)
        scale = (high - low) / (last - first)
        if scale < _SMALLEST_SCALE:
            return cls(1.0, first, dtype)  # The tensor is all zeros, which any scale holds.
        return cls(scale, first + round(-low / scale), dtype)

    def quantize(self, values: ArrayLike) -> NDArray[Any]:
        """Divide in float32, round ties to even, add the zero point and saturate."""
        with np.errstate(over="ignore"):
            codes = np.rint(np.asarray(values, np.float32) / np.float32(self.scale))
        codes = np.clip(codes + self.zero_point, *code_range(self.dtype))
        return np.where(np.isnan(codes), 0, codes).astype(self.dtype)

    def dequantize(self, codes: ArrayLike) -> NDArray[np.float32]:
        """The float32 values that the codes stand for."""
        steps = np.asarray(codes, np.float32) - np.float32(self.zero_point)
        with np.errstate(over="ignore"):
            return np.asarray(steps * np.float32(self.scale))

    def snap(self, values: ArrayLike) -> NDArray[np.float32]:
        """The nearest values on the grid."""
        return self.dequantize(self.quantize(values))
