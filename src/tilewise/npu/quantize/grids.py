"""The values that a quantized tensor can take."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewise._errors import BadValueError

Floats: TypeAlias = NDArray[np.floating[Any]]

FLOAT16_MAX = float(np.finfo(np.float16).max)

_INTEGER_TYPES = ("uint8", "int8", "uint16", "int16")

_SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)


@functools.cache
def code_range(dtype: str) -> tuple[int, int]:
    """The lowest and the highest code of a quantized type."""
    if dtype not in _INTEGER_TYPES:
        raise BadValueError(f"Can't quantize to {dtype}. Use one of: {', '.join(_INTEGER_TYPES)}.")
    limits = np.iinfo(dtype)
    return limits.min, limits.max


class Grid(ABC):
    """The codes that a chip stores, and the values that they stand for."""

    @abstractmethod
    def quantize(self, values: ArrayLike) -> NDArray[Any]: ...

    @abstractmethod
    def dequantize(self, codes: ArrayLike) -> Floats: ...

    @abstractmethod
    def values(self, low: float, high: float) -> Floats:
        """In order, every value that an input between `low` and `high` rounds to."""

    def snap(self, values: ArrayLike) -> Floats:
        """The nearest values on the grid, in float32."""
        return self.dequantize(self.quantize(values))


@dataclass(frozen=True)
class IntegerGrid(Grid):
    """The values (code - zero_point) * scale, for every code of `dtype`."""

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

    def dequantize(self, codes: ArrayLike) -> Floats:
        steps = np.asarray(codes, np.float32) - np.float32(self.zero_point)
        with np.errstate(over="ignore"):
            return np.asarray(steps * np.float32(self.scale))

    @property
    def limits(self) -> Floats:
        """The values of the lowest and the highest code."""
        return self.dequantize(code_range(self.dtype))

    def values(self, low: float, high: float) -> Floats:
        first, last = self.quantize([low, high]).tolist()
        return self.dequantize(np.arange(first, last + 1))


class Float16Grid(Grid):
    """The values of float16, which need no calibration."""

    def quantize(self, values: ArrayLike) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            return np.asarray(values).astype(np.float16)

    def dequantize(self, codes: ArrayLike) -> Floats:
        return np.asarray(codes, np.float32)

    def values(self, low: float, high: float) -> Floats:
        values = self.dequantize(np.arange(2**16, dtype=np.uint16).view(np.float16))
        lowest, highest = self.snap([low, high])
        values = values[np.isfinite(values) & (values >= lowest) & (values <= highest)]
        if lowest <= 0 <= highest:
            # No float16 weight is steep enough to tell a subnormal from the zero beside it.
            is_normal = np.abs(values) >= np.finfo(np.float16).smallest_normal
            values = values[(values == 0) | is_normal]
        return np.unique(values)
