"""The public op functions. Each works on arrays, and on traced values inside a kernel.

Most are made from their records. declarations.pyi shows them to editors and type checkers.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import as_dtype
from tilewise.ops import conversions, traced
from tilewise.ops.registry import OPS, Op, Option
from tilewise.ops.traced import Traced, apply
from tilewise.runtime.graph_kernel import GraphKernel

_op_kernels: dict[tuple[str, str | None], GraphKernel] = {}
# Calling it by name saves a trip through C, and a fifth of a small call.
_call = GraphKernel.__call__


def op_kernel(name: str, precision: str | None = None) -> GraphKernel:
    """One op of the catalog as a kernel."""
    kernel = _op_kernels.get((name, precision))
    if kernel is None:
        kernel = _op_kernels[name, precision] = GraphKernel(
            partial(apply, name), precision=precision
        )
    return kernel


def _standard_function(op: Op) -> Callable[..., Any]:
    name = op.name

    def unary(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
        return _call(op_kernel(name, precision), x, out=out)

    def binary(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
        return _call(op_kernel(name, precision), x1, x2, out=out)

    def ternary(
        x1: Any, x2: Any, x3: Any, /, *, out: Any = None, precision: str | None = None
    ) -> Any:
        return _call(op_kernel(name, precision), x1, x2, x3, out=out)

    function: Callable[..., Any] = (unary, binary, ternary)[op.arity - 1]
    if op.option:
        function = _with_option(name, op.option, function)
    if op.cheap_constants:
        function = _with_cheap_constants(op, function)
    function.__name__ = function.__qualname__ = name
    function.__doc__ = op.summary
    return function


def _beside_constant(x: Traced, *, name: str, constant: float, is_int: bool) -> Traced:
    """`is_int` keeps 2 and 2.0 apart, which are one key in a cache and promote differently."""
    return apply(name, x, int(constant) if is_int else float(constant))


def _with_cheap_constants(op: Op, plain: Callable[..., Any]) -> Callable[..., Any]:
    name, cheap = op.name, op.cheap_constants

    def function(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
        if type(x2) not in (int, float) or x2 not in cheap or isinstance(x1, int | float):
            return plain(x1, x2, out=out, precision=precision)
        # Under torch.compile x2 may be a symbol, so the constant is the record's own.
        constant, is_int = cheap[cheap.index(x2)], isinstance(x2, int)
        kernel = kernel_with(
            _beside_constant, precision, name=name, constant=constant, is_int=is_int
        )
        return _call(kernel, x1, out=out)

    return function


def _with_option(name: str, option: Option, plain: Callable[..., Any]) -> Callable[..., Any]:
    keyword, ops = option
    values = tuple(ops)

    def function(
        *operands: Any, out: Any = None, precision: str | None = None, **given: Any
    ) -> Any:
        value = given.pop(keyword, values[0])
        if given or len(operands) != OPS[name].arity:
            raise TypeError(f"{name} is called as {name}{signature}.")
        if value not in values:
            choices = " or ".join(f'"{it}"' for it in values)
            raise BadValueError(f"Unknown {keyword}={value!r}. Use {choices}.")
        return op_kernel(ops[value], precision)(*operands, out=out)

    signature = inspect.signature(plain)
    *operands, out, precision = signature.parameters.values()
    added = out.replace(name=keyword, default=values[0], annotation=str)
    signature = signature.replace(parameters=[*operands, added, out, precision])
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


@cache
def _cached_kernel(
    build: Callable[..., Traced], precision: str | None, **options: Any
) -> GraphKernel:
    return GraphKernel(partial(build, **options), precision=precision)


def kernel_with(build: Callable[..., Traced], precision: str | None, **options: Any) -> GraphKernel:
    if "dtype" in options:
        options["dtype"] = as_dtype(options["dtype"])
    return _cached_kernel(build, precision, **options)


def hub(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x itself, with no copy. No rewrite looks through it."""
    if out is None and not isinstance(x, Traced):
        return x
    return op_kernel("hub", precision)(x, out=out)


def clip(
    x: Any, /, min: Any = None, max: Any = None, *, out: Any = None, precision: str | None = None
) -> Any:
    """x limited to the range from min to max, either of which may be None. NaN passes on."""
    if min is None and max is None:
        return op_kernel("duplicate", precision)(x, out=out)
    if min is None or max is None:
        name, limit = ("minimum", max) if min is None else ("maximum", min)
        return op_kernel(name, precision)(x, limit, out=out)
    return kernel_with(traced.clip, precision)(x, min, max, out=out)


def cast(
    x: Any,
    /,
    dtype: Any,
    *,
    rounding: str | None = None,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """x in another dtype, rounded once by "rint", "round", "floor", "ceil", "trunc" or "odd".

    The default is "trunc" from float to integer, else "rint". Float to integer saturates, and NaN
    gives 0. Integer to integer wraps.
    """
    kernel = kernel_with(conversions.cast, precision, dtype=dtype, rounding=rounding)
    return kernel(x, out=out)


def quantize(
    x: Any,
    /,
    scale: Any,
    zero_point: Any,
    dtype: Any,
    *,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """round(x / scale) + zero_point, in float32 with ties to even, saturated to an integer type."""
    kernel = kernel_with(conversions.quantize, precision, dtype=dtype)
    return kernel(x, scale, zero_point, out=out)


def dequantize(
    q: Any, /, scale: Any, zero_point: Any, *, out: Any = None, precision: str | None = None
) -> Any:
    """(q - zero_point) * scale, in float32, or in the scale's dtype if that has 16 bits."""
    return kernel_with(conversions.dequantize, precision)(q, scale, zero_point, out=out)


if TYPE_CHECKING:
    from tilewise.runtime.declarations import *  # noqa: F403
else:
    _standard = {op.name: _standard_function(op) for op in OPS.values() if op.public}
    globals().update(_standard)
    __all__ = ["cast", "clip", "dequantize", "hub", "quantize"]
    __all__ += _standard
    # A function is pickled by name, and only its public name is there for good.
    for _name in __all__:
        globals()[_name].__module__ = "tilewise"
