"""What a kernel can't do, each with what to write in its place."""

from typing import Any, NoReturn

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise.ops.traced import TORCH_MESSAGE

_MATRIX_PRODUCT = (
    "is a matrix product, and kernels are for the math between those. Compute it outside, and pass "
    "the result in."
)
VARYING = (
    "has a size that depends on the values of an array, which a kernel can't have. Index outside "
    "and pass the result in, or keep the shape with np.where(mask, a, b)."
)
INDEX_MESSAGE = (
    "A kernel can't index like this. It reads by arrays of integers, but can't write by them (a "
    "scatter). One mask may stand beside whole axes, on the way to y[mask] = ... or to a "
    "reduction. Index outside, or keep the shape with np.where(mask, a, b)."
)
MASKED_MESSAGE = (
    f"x[mask] {VARYING} It works only on the way to y[mask] = ... with the same mask, or to a sum, "
    "a mean or their like over all its elements."
)
_SCATTER = (
    "writes to places that an array names (a scatter), which a kernel can't do. Do it outside."
)
_SORT = "sorts along an axis, which a kernel can't do. Call it outside, and pass the result in."
_SCAN = "is a scan that kernels lack. They have cumsum, cumprod, and running extremes."
_COMPLEX = "has complex numbers, which kernels don't take. Call it outside."
_DATA = "needs the array's elements in Python, which ends a fused loop. Call it outside."
_TRUTH = (
    "of an array is what Python's if, while, and, or, not, min and max need, and it ends a fused "
    "loop. Use np.where or tw.where(condition, a, b), &, |, ~, tw.minimum or tw.maximum."
)
_NUMBER = (
    "of an array needs its element in Python, which ends a fused loop. Use NumPy's or Tilewise's "
    "functions on it: np.sin or tw.sin for math.sin, and x.astype(float) or tw.cast for float(x)."
)

_REASONS = {
    name: reason
    for reason, names in {
        _MATRIX_PRODUCT: "@ dot vdot inner matmul matvec vecmat vecdot tensordot einsum multi_dot",
        VARYING: "compress extract nonzero flatnonzero argwhere",
        _SCATTER: "put put_along_axis place at bincount histogram",
        _SORT: "sort argsort partition argpartition median nanmedian percentile quantile unique",
        _SCAN: "accumulate unwrap",
        _COMPLEX: "fft ifft rfft irfft fft2 ifft2 fftn ifftn",
        _DATA: "item tolist tobytes",
        _TRUTH: "bool",
        _NUMBER: "float int complex index round",
    }.items()
    for name in names.split()
}


class _NoSuchAttributeError(BadTypeError, AttributeError):
    """An array's attribute or method, asked of a traced value."""


def _message(spelled: str) -> str:
    otherwise = (
        "can't be used inside a kernel, which takes what is element-wise, reduces along axes or "
        "only rearranges. Write it with such functions, or call it outside."
    )
    if spelled.startswith("scipy.special."):
        otherwise = "is none of Tilewise's ops. Write it with those, or call it outside."
    if spelled.startswith("torch."):
        return f"{spelled} {TORCH_MESSAGE}"
    if spelled.startswith("math."):
        otherwise = _NUMBER
    return f"{spelled} {_REASONS.get(spelled.rpartition('.')[2], otherwise)}"


def refusal_of(spelled: str) -> UnsupportedError:
    return UnsupportedError(_message(spelled))


def refuse(spelled: str) -> NoReturn:
    raise refusal_of(spelled)


def refuse_attribute(name: str) -> NoReturn:
    raise _NoSuchAttributeError(_message(f".{name}"))


def refuse_operand(value: Any) -> NoReturn:
    kind = value.__class__.__name__
    if isinstance(value, complex):
        raise BadTypeError(
            f"Kernels don't take complex numbers, such as {value!r}. Compute the real and the "
            "imaginary part as two real values."
        )
    if hasattr(type(value), "__array__") or isinstance(value, list | tuple):
        raise BadTypeError(
            f"A graph can't hold a {kind} that is not one of the kernel's arguments. Pass arrays "
            "in as arguments, or make them inside, with np.array, np.zeros, np.arange and the like."
        )
    raise BadTypeError(f"A kernel computes with real numbers and arrays, not with a {kind}.")
