"""The ufuncs of scipy.special: ops of the catalog, and a few compositions of them."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewise._forking import imported
from tilewise.ops.definitions import where
from tilewise.ops.forms.registry import composition, loop_operands, to
from tilewise.ops.registry import OPS
from tilewise.ops.traced import Traced, apply

# Any other ufunc means the op of its own name, if there is one.
_OP_NAMES = {"expit": "sigmoid", "gammaln": "lgamma", "psi": "digamma"}


def _xlog1py(x: Traced, y: Traced) -> Any:
    return x * apply("log1p", where((x == 0) & (y == y), 0, y))


def _entr(x: Traced) -> Traced:
    return where(x < 0, -math.inf, where(x == 0, 0, -x * apply("log", where(x == 0, 1, x))))


def _exprel(x: Traced) -> Traced:
    divisor = where((x == 0) | (x == math.inf), 1, x)
    return where(x == 0, 1, apply("expm1", x) / divisor)


def _huber(delta: Traced, r: Traced) -> Traced:
    loss = where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta))
    return where(delta < 0, math.inf, loss)


def _boxcox(logarithm: str, x: Traced, power: Traced) -> Traced:
    log, divisor = apply(logarithm, x), where(power == 0, 1, power)
    return where(power == 0, log, apply("expm1", divisor * log) / divisor)


def _inverse_boxcox(exponential: str, y: Traced, power: Traced) -> Traced:
    divisor = where(power == 0, 1, power)
    scaled = apply("log1p", where(power == 0, 0, power * y)) / divisor
    return apply(exponential, where(power == 0, y, scaled))


def _relative_entropy(x: Traced, y: Traced) -> Traced:
    is_inside = (x > 0) & (y > 0)
    a, b = where(is_inside, x, 1), where(is_inside, y, 1)
    # Near 1 the quotient has lost its digits, and far from it the quotient may overflow.
    is_near = abs(a - b) < 0.5 * b
    near = apply("log1p", where(is_near, a - b, 0) / b)
    inside = a * where(is_near, near, apply("log", a) - apply("log", b))
    outside = where((x == 0) & (y >= 0), 0, to(math.inf, x.dtype))
    return where(is_inside, inside, where((x == x) & (y == y), outside, x + y))


def _kl_divergence(x: Traced, y: Traced) -> Any:
    return _relative_entropy(x, y) + where((x >= 0) & (y > 0), y - x, 0)


def _pseudo_huber(delta: Traced, r: Traced) -> Traced:
    """delta**2 * (sqrt(1 + (r / delta)**2) - 1), without its cancellation."""
    divisor = apply("hypot", delta, r) + delta
    loss = delta * r * (r / where(divisor == 0, 1, divisor))
    return where(delta < 0, math.inf, where((delta == 0) | (r == 0), 0, loss))


_COMPOSED: dict[str, Callable[..., Any]] = {
    "boxcox": partial(_boxcox, "log"),
    "boxcox1p": partial(_boxcox, "log1p"),
    "cosm1": lambda x: -2 * apply("square", apply("sin", 0.5 * x)),
    "entr": _entr,
    "erfcinv": lambda y: apply("ndtri", 0.5 * y) * -math.sqrt(0.5),
    "exp10": lambda x: 10**x,
    "exprel": _exprel,
    "huber": _huber,
    "inv_boxcox": partial(_inverse_boxcox, "exp"),
    "inv_boxcox1p": partial(_inverse_boxcox, "expm1"),
    "kl_div": _kl_divergence,
    "log_expit": lambda x: -apply("softplus", -x),
    "pseudo_huber": _pseudo_huber,
    "rel_entr": _relative_entropy,
    "xlog1py": _xlog1py,
}


@composition
def _scipy_special(name: str, *operands: Any) -> Any:
    values = loop_operands(getattr(imported("scipy.special"), name), operands)
    if name in _COMPOSED:
        return _COMPOSED[name](*values)
    return apply(_OP_NAMES.get(name, name), *values)


def is_scipys(ufunc: np.ufunc) -> bool:
    """Whoever holds one has imported SciPy already."""
    return getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc


def scipy_form(name: str) -> Callable[..., Traced] | None:
    is_known = name in _COMPOSED or _OP_NAMES.get(name, name) in OPS
    return partial(_scipy_special, name) if is_known else None
