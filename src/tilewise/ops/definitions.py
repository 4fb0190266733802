"""What the formulas of `Op.definitions` are written with."""

from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import numpy as np

from tilewise.ir.dtypes import Array, DType
from tilewise.ir.shapes import broadcasts_to
from tilewise.ops.registry import OPS
from tilewise.ops.traced import Recorder, Traced, apply

# (a scalar, a tile): a tile of that shape, filled with the scalar.
FILL_LIKE = "fill_like"


class NotApplicableError(Exception):
    """A definition does not fit these operands, or needs an op that the target lacks."""


class Tensor(Traced):
    """A value of a model, as an identity sees it. Ops on it go to its recorder, by name."""

    def __init__(
        self, recorder: Recorder, value: Any, read: Callable[[Any], Array | None], dtype: DType
    ) -> None:
        self.recorder, self.value, self._read, self._dtype = recorder, value, read, dtype
        self.weak = False

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def constant(self) -> Array | None:
        return self._read(self.value)

    def negated(self) -> Traced | Array:
        """Worked out now, if it is a constant."""
        array = self.constant
        return -self if array is None else -array

    def as_scalar(self, beside: "Tensor") -> float:
        """The one number that fills a constant, if a scalar in its place gives the same shape."""
        array = self.constant
        if array is None or array.size == 0 or np.any(array != array.flat[0]):
            raise NotApplicableError
        require(broadcasts_to(array.shape, tuple(beside.value.shape or ())))
        return float(array.flat[0])


def require(condition: object) -> None:
    if not condition:
        raise NotApplicableError


def composed(name: str, *operands: Traced) -> Traced:
    """Another op's composition, as a part of this one."""
    return OPS[name].compositions[0].formula(*operands)


def clip_node(x: Tensor, low: float | None, high: float | None) -> Traced:
    """ONNX's Clip, which many NPUs run that lack Max and Min."""
    return apply("Clip", x, low, high)


def where(condition: Traced, chosen: Any, otherwise: Any) -> Traced:
    return apply("where", condition, chosen, otherwise)


def polynomial_of(x: Traced, coefficients: Sequence[SupportsFloat]) -> Traced:
    """Lowest degree first, and at least two."""
    *lower, second, highest = map(float, coefficients)
    total = x * highest + second
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def has_sign_bit(x: Traced) -> Traced:
    """For anything but NaN, without integer ops: 1 / -0 is -inf."""
    return (x < 0) | (apply("reciprocal", x) < 0)
