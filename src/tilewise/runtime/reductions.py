"""The public functions along axes. Each works on arrays, and on traced values inside a kernel."""

import builtins
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

from tilewise.ops.along.registry import along, as_axes
from tilewise.ops.reductions.norms import norm
from tilewise.ops.traced import Traced
from tilewise.runtime.functions import kernel_with

Axis: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None


def call_along(
    name: str,
    operands: Sequence[Any],
    axis: Axis,
    keepdims: bool,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    kernel = kernel_with(
        _traced, precision, name=name, axes=as_axes(name, axis), keepdims=bool(keepdims)
    )
    return kernel(*operands, out=out)


def _traced(*operands: Any, name: str, axes: tuple[int, ...] | None, keepdims: bool) -> Traced:
    return along(name, *operands, axes=axes, keepdims=keepdims)


def _traced_norm(
    x: Any, eps: Any, *given: Any, name: str, axes: tuple[int, ...] | None, has_weight: bool
) -> Traced:
    rest = iter(given)
    return norm(name, x, eps, next(rest) if has_weight else None, next(rest, None), axes)


def _call_norm(
    name: str, x: Any, weight: Any, bias: Any, axis: Axis, eps: Any, out: Any, precision: str | None
) -> Any:
    axes, has_weight = as_axes(name, axis), weight is not None
    kernel = kernel_with(_traced_norm, precision, name=name, axes=axes, has_weight=has_weight)
    return kernel(x, eps, *(it for it in (weight, bias) if it is not None), out=out)


def sum(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """The sum. Integers and bool give 64 bits."""
    return call_along("sum", [x], axis, keepdims, out, precision)


def prod(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """The product. Integers and bool give 64 bits."""
    return call_along("prod", [x], axis, keepdims, out, precision)


def mean(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """The mean. Integers give float64."""
    return call_along("mean", [x], axis, keepdims, out, precision)


def var(
    x: Any,
    /,
    axis: Axis = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """The variance: the squared deviations from the mean, over their count minus ddof."""
    return call_along("var", [x, ddof], axis, keepdims, out, precision)


def std(
    x: Any,
    /,
    axis: Axis = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """The standard deviation: the root of var."""
    return call_along("std", [x, ddof], axis, keepdims, out, precision)


def max(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """The largest value. NaN passes on, and -0 is below +0."""
    return call_along("max", [x], axis, keepdims, out, precision)


def min(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """The smallest value. NaN passes on, and -0 is below +0."""
    return call_along("min", [x], axis, keepdims, out, precision)


def argmax(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """The place of the first largest value, or the first NaN. Several axes count as one."""
    return call_along("argmax", [x], axis, keepdims, out, precision)


def argmin(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """The place of the first smallest value, or the first NaN. Several axes count as one."""
    return call_along("argmin", [x], axis, keepdims, out, precision)


def any(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """Whether any value is not zero."""
    return call_along("any", [x], axis, keepdims, out, precision)


def all(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """Whether no value is zero."""
    return call_along("all", [x], axis, keepdims, out, precision)


def logsumexp(
    x: Any,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """log(sum(exp(x))), with no overflow."""
    return call_along("logsumexp", [x], axis, keepdims, out, precision)


def softmax(x: Any, /, axis: Axis = -1, *, out: Any = None, precision: str | None = None) -> Any:
    """exp(x) / sum(exp(x)), with no overflow."""
    return call_along("softmax", [x], axis, False, out, precision)


def log_softmax(
    x: Any, /, axis: Axis = -1, *, out: Any = None, precision: str | None = None
) -> Any:
    """x - logsumexp(x), accurate near zero too."""
    return call_along("log_softmax", [x], axis, False, out, precision)


def layer_norm(
    x: Any,
    /,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: Axis = -1,
    eps: Any = 1e-5,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""
    return _call_norm("layer_norm", x, weight, bias, axis, eps, out, precision)


def rms_norm(
    x: Any,
    /,
    weight: Any = None,
    *,
    axis: Axis = -1,
    eps: Any = 1e-6,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """x / sqrt(mean(x * x) + eps) * weight."""
    return _call_norm("rms_norm", x, weight, None, axis, eps, out, precision)


FUNCTIONS = (
    *(sum, prod, mean, var, std, max, min, argmax, argmin, any, all, logsumexp),
    *(softmax, log_softmax, layer_norm, rms_norm),
)
# `from tilewise import *` must not hide Python's own.
STARRED = [it.__name__ for it in FUNCTIONS if not hasattr(builtins, it.__name__)]
# A function is pickled by name, and only its public name is there for good.
for _function in FUNCTIONS:
    _function.__module__ = "tilewise"
