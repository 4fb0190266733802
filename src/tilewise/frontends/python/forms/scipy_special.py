"""The ufuncs of scipy.special: ops of the catalog, and a few compositions of them.

SciPy works out a float32 result in float64. These stay in the operands' type, so no step may
overflow or underflow where the result doesn't. The side of a `where` that is not taken gets
harmless operands, or it would put NaN in the gradient.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewise._forking import imported
from tilewise.frontends.python.forms.registry import composition, loop_operands, to
from tilewise.ir.dtypes import FLOAT64
from tilewise.ops.definitions import polynomial_of, where
from tilewise.ops.registry import OPS
from tilewise.ops.traced import Traced, apply

# Any other ufunc means the op of its own name, if there is one.
_OP_NAMES = {"expit": "sigmoid", "psi": "digamma"}

# Below this exp(t) is finite in float32, and above it exp(t / 2) - 1 is exp(t / 2) in float64.
_LARGE_EXPONENT = 80
_LN2 = math.log(2)
# Far out, erfc halves from x to x + P(1 / x**2) / x. This P comes from its asymptotic series.
_HALVING_STEP = [_LN2 / 2 * term for term in (1, -(2 + _LN2) / 4, (6 + 3 * _LN2 + _LN2**2) / 8)]


def _unsigned_zero(condition: Traced, value: Traced) -> Traced:
    """Where the condition holds, -0 becomes +0. Unlike a constant, that keeps the gradient."""
    return where(condition, value + 0.0, value)


def _is_tiny(t: Traced) -> Traced:
    """Whether its square vanishes beside 1."""
    return abs(t) < math.sqrt(np.finfo(t.dtype).eps)


def _expm1_over(t: Traced, divisor: Traced) -> Traced:
    """expm1(t) / divisor, which may be finite where expm1(t) is not."""
    is_large = t > _LARGE_EXPONENT
    factor = apply("expm1", where(is_large, 0.5 * t, t))
    return factor / divisor * where(is_large, factor, 1)


def _xlog1py(x: Traced, y: Traced) -> Traced:
    is_hidden = (x == 0) & ((y <= -1) | (y == math.inf))
    return _unsigned_zero(x == 0, x * apply("log1p", where(is_hidden, 0, y)))


def _entr(x: Traced) -> Traced:
    return where(x < 0, -math.inf, where(x == 0, 0, -x * apply("log", where(x == 0, 1, x))))


def _exprel(x: Traced) -> Traced:
    is_tiny = _is_tiny(x)
    return where(is_tiny, 1 + 0.5 * x, _expm1_over(x, where(is_tiny | (x == math.inf), 1, x)))


def _erfcinv(y: Traced) -> Traced:
    """The inverse of erfc, by ndtri(y / 2).

    Half of a subnormal y is rounded, so float32 takes ndtri(y) there, and corrects the result.
    """
    is_whole = y <= (0 if y.dtype == FLOAT64 else 2 * float(np.finfo(y.dtype).smallest_normal))
    x = apply("ndtri", where(is_whole, y, 0.5 * y)) * -math.sqrt(0.5)
    if y.dtype == FLOAT64:
        return x
    inverse = 1 / where(is_whole, x, 1)
    return where(is_whole, x + inverse * polynomial_of(inverse * inverse, _HALVING_STEP), x)


def _huber(delta: Traced, r: Traced) -> Traced:
    loss = where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta))
    return where(delta < 0, math.inf, loss)


def _times_power(power: Traced, value: Traced) -> Traced:
    """power * value, where a power of 0 makes 0 of an infinite value too."""
    return power * where((power == 0) & apply("isinf", value), 0, value)


def _boxcox(logarithm: str, x: Traced, power: Traced) -> Traced:
    log = apply(logarithm, x)
    exponent = _times_power(power, log)
    is_tiny = _is_tiny(exponent)
    series = log * (1 + 0.5 * where(is_tiny, exponent, 0))
    return where(is_tiny, series, _expm1_over(exponent, where(is_tiny, 1, power)))


def _inverse_boxcox(exponential: str, y: Traced, power: Traced) -> Traced:
    """The exponential of log1p(power * y) / power."""
    product = _times_power(power, y)
    is_tiny, is_huge = _is_tiny(product), (product == math.inf) & apply("isfinite", y)
    # A product that overflows is scaled down by the whole range, which leaves it at least 1.
    span = int(np.finfo(y.dtype).maxexp)
    scale = where(is_huge, to(2.0 ** (-span // 2), y.dtype), 1)
    log = apply("log1p", where(is_huge, (power * scale) * (y * scale) - 1, product))
    quotient = where(is_huge, log + span * _LN2, log) / where(is_tiny, 1, power)
    series = y * (1 - 0.5 * where(is_tiny, product, 0))
    return apply(exponential, where(is_tiny, series, quotient))


def _log_ratio(a: Traced, b: Traced) -> Traced:
    """log(a / b). Near 1 the quotient has lost its digits, and far from it may leave the range."""
    ratio = a / b
    is_near = (ratio > 0.5) & (ratio < 2)
    is_normal = (ratio >= float(np.finfo(a.dtype).smallest_normal)) & (ratio < math.inf)
    quotient = where(is_near, a - b, a) / where(is_normal, b, 1)
    far = apply("log", where(is_near, 1, quotient)) - apply("log", where(is_normal, 1, b))
    return where(is_near, apply("log1p", where(is_near, quotient, 0)), far)


def _divergence(x: Traced, y: Traced, *, adds_difference: bool) -> Traced:
    """x * log(x / y), with or without y - x."""
    is_inside = (x > 0) & (y > 0)
    a, b = where(is_inside, x, 1), where(is_inside, y, 1)
    log = _log_ratio(a, b)
    inside = apply("fma", a, log, b - a) if adds_difference else a * log
    outside = where((x == 0) & (y >= 0), y if adds_difference else 0, to(math.inf, x.dtype))
    return where(is_inside, inside, where((x == x) & (y == y), outside, x + y))


def _pseudo_huber(delta: Traced, r: Traced) -> Traced:
    """delta**2 * (sqrt(1 + (r / delta)**2) - 1), by the ratio of the shorter to the longer."""
    width, r = where((delta == 0) | (r == 0), 1, delta), where(delta == 0, 0, r)
    is_far = abs(r) > width
    shorter = where(is_far, width, r)
    ratio = shorter / where(is_far, abs(r), width)
    divisor = apply("sqrt", 1 + ratio * ratio) + where(is_far, ratio, 1)
    loss = shorter * (where(is_far, abs(r), r) / divisor)
    return where(delta < 0, math.inf, where(width == math.inf, math.nan, loss))


_COMPOSED: dict[str, Callable[..., Any]] = {
    "boxcox": partial(_boxcox, "log"),
    "boxcox1p": partial(_boxcox, "log1p"),
    "cosm1": lambda x: _unsigned_zero(x == 0, -2 * apply("square", apply("sin", 0.5 * x))),
    "entr": _entr,
    "erfcinv": _erfcinv,
    "exp10": lambda x: 10**x,
    "exprel": _exprel,
    # At -inf, SciPy's is not C's.
    "gammaln": lambda x: where(x == -math.inf, x, apply("lgamma", x)),
    "huber": _huber,
    "inv_boxcox": partial(_inverse_boxcox, "exp"),
    "inv_boxcox1p": partial(_inverse_boxcox, "expm1"),
    "kl_div": partial(_divergence, adds_difference=True),
    "log_expit": lambda x: -apply("softplus", -x),
    "pseudo_huber": _pseudo_huber,
    "rel_entr": partial(_divergence, adds_difference=False),
    "round": lambda x: _unsigned_zero(x != 0, apply("round", x)),
    "xlog1py": _xlog1py,
}


def _ufunc_named(name: str) -> Any:
    """SciPy's ufunc, which under SCIPY_ARRAY_API lies inside a function of the same name."""
    found = getattr(imported("scipy.special"), name, None)
    return getattr(found, "__wrapped__", found)


@composition
def _scipy_special(name: str, *operands: Any) -> Any:
    values = loop_operands(_ufunc_named(name), operands)
    if name in _COMPOSED:
        return _COMPOSED[name](*values)
    return apply(_OP_NAMES.get(name, name), *values)


def is_scipys(ufunc: np.ufunc) -> bool:
    """Whether the ufunc is one of scipy.special's, which must then be imported already."""
    return "scipy.special" in sys.modules and _ufunc_named(ufunc.__name__) is ufunc


def scipy_form(name: str) -> Callable[..., Traced] | None:
    # Before 1.15, SciPy's is infinite at the negative poles, where the op gives NaN.
    if name == "gamma" and not math.isnan(_ufunc_named(name)(-1.0)):
        return None
    is_known = name in _COMPOSED or _OP_NAMES.get(name, name) in OPS
    return partial(_scipy_special, name) if is_known else None
