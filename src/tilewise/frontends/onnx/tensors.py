"""What a model declares about a tensor, and fitting users' arrays to it."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.ir.dtypes import BFLOAT16
from tilewise.ir.shapes import UNKNOWN_SIZE, format_shape

Array: TypeAlias = NDArray[Any]
# A dynamic dimension is its name, or "?" when it has none.
Shape: TypeAlias = tuple[int | str, ...]

_MAX_AXES = 64  # NumPy's limit


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def numpy_dtype(element_type: int, owner: str) -> np.dtype[Any]:
    """The dtype for an ONNX element type."""
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        raise BadValueError(
            f"{owner} has no valid element type ({element_type}). Export the model again."
        ) from None


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's name, dtype and shape. The shape is None when not even its rank is known."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None

    @classmethod
    def from_value(cls, value: ir.Value) -> Self:
        name = str(value.name)
        if not isinstance(value.type, ir.TensorType | None):
            raise UnsupportedError(
                f"'{name}' is a sequence, map or optional value. Only tensors are supported."
            )
        shape = None if value.shape is None else tuple(map(_dimension, value.shape))
        return cls(name, numpy_dtype(int(value.dtype or 0), f"'{name}'"), shape)

    def static_shape(self) -> tuple[int, ...]:
        """The shape, which must have no dynamic dimension."""
        if self.shape is not None and all(isinstance(size, int) for size in self.shape):
            sizes = tuple(int(size) for size in self.shape)
            if len(sizes) > _MAX_AXES:
                raise BadValueError(
                    f"Input '{self.name}' has {len(sizes)} axes, and an array at most {_MAX_AXES}. "
                    "Merge some."
                )
            if math.prod(filter(None, sizes)) * self.dtype.itemsize > sys.maxsize:
                raise BadValueError(
                    f"Input '{self.name}' is {format_shape(sizes)}, too large for any memory. "
                    "Split it."
                )
            return sizes
        found = "no shape" if self.shape is None else f"the shape {format_shape(self.shape)}"
        words = [str(size) if isinstance(size, int) else "N" for size in self.shape or "?"]
        raise BadValueError(
            f"Input '{self.name}' is dynamic: it has {found}. "
            f"Fix it: --input-shape {self.name}={','.join(words)}"
        )

    def accepts(self, shape: Sequence[int]) -> bool:
        """Whether an array of exactly this shape fits."""
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            isinstance(wanted, str) or wanted == size
            for wanted, size in zip(self.shape, shape, strict=True)
        )

    def fit_shape(self, shape: tuple[int, ...], origin: str) -> tuple[int, ...]:
        """`shape`, with leading axes of size 1 added or dropped to reach the declared rank."""
        if self.shape is None:
            return shape
        fitted = (1,) * (len(self.shape) - len(shape)) + shape
        while len(fitted) > len(self.shape) and fitted[0] == 1:
            fitted = fitted[1:]
        if self.accepts(fitted):
            return fitted
        if len(fitted) == 4 and self.accepts([fitted[axis] for axis in (0, 3, 1, 2)]):
            advice = "It looks like NHWC: transpose it to NCHW."
        elif self.accepts(fitted[1:]) or self.accepts((1, *fitted[1:])):
            advice = "If it stacks several samples, give each one on its own."
        else:
            advice = "Give an array of that shape."
        raise BadValueError(
            f"{origin} has the shape {format_shape(shape)}, but input '{self.name}' needs "
            f"{format_shape(self.shape)}. {advice}"
        )

    def fit(self, values: ArrayLike, origin: str) -> Array:
        """`values` in the declared shape and dtype. Only a float input may round them."""
        try:
            array = np.asarray(values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadTypeError(f"{origin} is not an array ({error}). Give a NumPy array.") from None
        if (shape := self.fit_shape(array.shape, origin)) != array.shape:
            array = array.reshape(shape)
        if array.dtype == self.dtype:
            return array
        if array.dtype.kind in "biu" or is_float(array.dtype):
            with np.errstate(all="ignore"):
                converted = array.astype(self.dtype)
            if is_float(self.dtype) or np.array_equal(converted, array):
                return converted
        raise BadTypeError(
            f"{origin} holds {array.dtype} values that input '{self.name}' ({self.dtype}) "
            f"can't hold. Convert it to {self.dtype}."
        )


def match_names(given: Iterable[str], inputs: Sequence[TensorSpec], origin: str) -> None:
    """Refuse names that are not exactly the model's inputs."""
    names = [spec.name for spec in inputs]
    present = list(given)
    listing = f"The model's inputs are: {', '.join(names) or 'none'}."
    for name in present:
        if name not in names:
            raise BadValueError(f"{origin} names '{name}', which is not an input. {listing}")
    for name in names:
        if name not in present:
            raise BadValueError(f"{origin} has no array for input '{name}'. {listing}")


def _dimension(size: int | ir.SymbolicDim) -> int | str:
    if isinstance(size, int):
        return size if size >= 0 else UNKNOWN_SIZE  # Some exporters write -1.
    return size.value or UNKNOWN_SIZE
