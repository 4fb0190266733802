"""The ops that are timed, their inputs, and their true values."""

from types import SimpleNamespace
from typing import Any

import ml_dtypes
import mpmath
import numpy as np
import scipy.special

Array = Any

_PAGE = 4096
_FLOAT64_SAMPLE = 500

# The range of each argument.
RANGES = {
    "sin": [(-10, 10)],
    "cos": [(-10, 10)],
    "exp": [(-10, 10)],
    "expm1": [(-5, 5)],
    "log": [(0.01, 100)],
    "log1p": [(-0.9, 10)],
    "pow": [(0.1, 10), (-3, 3)],
    "erf": [(-3, 3)],
    "erfc": [(-3, 5)],
    "atan": [(-10, 10)],
    "atan2": [(-10, 10), (-10, 10)],
    "asin": [(-1, 1)],
    "acos": [(-1, 1)],
    "sinh": [(-10, 10)],
    "cosh": [(-10, 10)],
    "tanh": [(-5, 5)],
    "asinh": [(-10, 10)],
    "acosh": [(1, 100)],
    "atanh": [(-0.99, 0.99)],
    "sigmoid": [(-8, 8)],
    "silu": [(-8, 8)],
    "gelu": [(-4, 4)],
    "softplus": [(-8, 8)],
}
SPECIAL_RANGES = {
    "lgamma": [(0.01, 30)],
    "digamma": [(0.01, 30)],
    "erfinv": [(-0.9999, 0.9999)],
    "ndtr": [(-6, 6)],
    "log_ndtr": [(-10, 10)],
    "ndtri": [(1e-6, 0.9999)],
    "logit": [(1e-6, 0.9999)],
    "xlogy": [(0, 10), (0.01, 100)],
}

NUMPY = SimpleNamespace(
    **vars(np),
    **{name: getattr(scipy.special, name.replace("lgamma", "gammaln")) for name in SPECIAL_RANGES},
    erf=scipy.special.erf,
    erfc=scipy.special.erfc,
    sigmoid=scipy.special.expit,
    silu=lambda x: x * scipy.special.expit(x),
    gelu=lambda x: x * scipy.special.ndtr(x),
    softplus=lambda x: np.logaddexp(0, x),
)
_MPMATH = SimpleNamespace(
    **vars(mpmath),
    lgamma=mpmath.loggamma,
    ndtr=mpmath.ncdf,
    log_ndtr=lambda x: mpmath.log1p(-mpmath.ncdf(-x)) if x > 0 else mpmath.log(mpmath.ncdf(x)),
    ndtri=lambda p: mpmath.erfinv(2 * p - 1) * mpmath.sqrt(2),
    logit=lambda p: mpmath.log(p / (1 - p)),
    xlogy=lambda x, y: x * mpmath.log(y),
    pow=mpmath.power,
    silu=lambda x: x * mpmath.sigmoid(x),
    gelu=lambda x: x * mpmath.ncdf(x),
    softplus=lambda x: mpmath.log1p(mpmath.exp(x)),
)


def aligned(array: Array, dtype: Any = None) -> Array:
    """A copy at the start of a page, since alignment alone can change a time by a tenth."""
    dtype = np.dtype(dtype or array.dtype)
    size = array.size * dtype.itemsize
    room = np.empty(size + _PAGE, np.uint8)
    start = -room.ctypes.data % _PAGE
    copy = room[start : start + size].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def uniform(low: float, high: float, shape: Any, dtype: Any = np.float32, seed: int = 0) -> Array:
    return aligned(np.random.default_rng(seed).uniform(low, high, shape), dtype)


def arguments_of(op: str, size: int, dtype: Any = np.float32) -> list[Array]:
    ranges = (RANGES | SPECIAL_RANGES)[op]
    return [uniform(*limits, size, dtype, seed) for seed, limits in enumerate(ranges)]


def true_values(op: str, arguments: list[Array]) -> Array:
    """In a wider type. For float64 that is slow, so only the first few are computed."""
    if arguments[0].dtype != np.float64:
        return getattr(NUMPY, op)(*(array.astype(np.float64) for array in arguments))
    rows = zip(*(array[:_FLOAT64_SAMPLE].tolist() for array in arguments), strict=True)
    with mpmath.workdps(30):
        texts = [str(getattr(_MPMATH, op)(*map(mpmath.mpf, row))) for row in rows]
    return np.array(list(map(np.longdouble, texts)))


def largest_ulp_error(results: Array, truth: Array) -> float:
    """Infinite if a result is NaN."""
    format_ = ml_dtypes.finfo(results.dtype)
    exponents = np.frexp(np.maximum(abs(truth), float(format_.smallest_normal)))[1] - 1
    distances = abs(results[: truth.size].astype(truth.dtype) - truth)
    errors = np.ldexp(distances, format_.nmant - exponents)
    return float(np.nan_to_num(errors.max(), nan=np.inf, posinf=np.inf))
