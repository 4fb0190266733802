"""NumPy's element-wise functions that are not ufuncs. Parameters have NumPy's names."""

import math
import operator
import sys
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.frontends.python.forms.conversions import astype
from tilewise.frontends.python.forms.masks import store
from tilewise.frontends.python.forms.refusals import VARYING
from tilewise.frontends.python.forms.registry import composition, form, result_type, to
from tilewise.ir.dtypes import BOOL, FLOAT64, FLOATS, INTEGERS, DType, as_dtype, is_bfloat16
from tilewise.ops.conversions import cast
from tilewise.ops.definitions import where
from tilewise.ops.traced import Traced, apply, as_traced, clip, recorder_of

_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")


def into(out: Any, result: Traced) -> Traced:
    return result if out is None else store(out, result, "out")


@form("where")
def _where(condition: Any, *choices: Any) -> Traced:
    if not choices:
        raise UnsupportedError(f"np.where(condition) {VARYING}")
    if len(choices) != 2:
        raise BadValueError("np.where takes a condition and two choices. Give both.")
    return where(condition, *choices)


def _never_reached(x: Any, bound: Any, end: str) -> bool:
    """Whether the bound is a Python integer past that end of x's dtype, which NumPy then drops."""
    if type(bound) is not int or not isinstance(x, Traced) or x.recorder or x.weak:
        return False
    if x.dtype not in INTEGERS:
        return False
    return bound < np.iinfo(x.dtype).min if end == "min" else bound > np.iinfo(x.dtype).max


def _waits_for(x: Any, low: Any, high: Any) -> bool:
    """Whether x and a Python number could widen further than all three do together."""
    if recorder_of([x, low, high]):
        return True
    return result_type(to(x, result_type(x, low)), high) != result_type(x, low, high)


@form("clip", ".clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **named: Any) -> Traced:
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    if (dtype := named.pop("dtype", None)) is not None:
        a, low, high = (
            operand if operand is None else astype(operand, as_dtype(dtype))
            for operand in (a, low, high)
        )
    mask, casting = named.pop("where", True), named.pop("casting", None)
    if unknown := named.keys() - {"order", "subok"}:
        raise BadTypeError(f"np.clip has no keyword {min(unknown)}. Its bounds are min and max.")
    low = None if _never_reached(a, low, "min") else low
    high = None if _never_reached(a, high, "max") else high
    if low is not None and isinstance(high, Traced | np.generic) and _waits_for(a, low, high):
        a = apply("where", True, a, high)
    result = apply("duplicate", a) if low is high is None else clip(a, low, high)
    how = "item" if casting == "unsafe" else "out"
    return result if out is None else store(out, result, how, mask)


@composition
def _round_to(x: Any, decimals: int) -> Traced:
    value = as_traced(x)
    if value.dtype not in FLOATS and decimals >= 0:
        return value
    # NumPy multiplies its way up, which past 1e22 is not the nearest float.
    scale = math.prod([10.0] * min(abs(decimals), sys.float_info.max_10_exp + 1))
    dtype = value.dtype if value.dtype in FLOATS else FLOAT64
    # Each step is rounded, as NumPy's are: in float16 that decides which way a value goes.
    factor = cast(scale, dtype)
    there, back = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    whole = apply("round", cast(apply(there, value, factor), dtype))
    return astype(apply(back, whole, factor), value.dtype)


@form("round", "around", ".round")
def _round(a: Any, decimals: Any = 0, out: Any = None) -> Traced:
    places = operator.index(decimals)
    return into(out, _round_to(a, places) if places else apply("round", a))


@form("fix")
def _fix(x: Any, out: Any = None) -> Traced:
    return into(out, apply("trunc", x))


@form("isposinf")
def _isposinf(x: Any, out: Any = None) -> Traced:
    return into(out, apply("isinf", x) & (x > 0))


@form("isneginf")
def _isneginf(x: Any, out: Any = None) -> Traced:
    return into(out, apply("isinf", x) & (x < 0))


def _largest(dtype: DType) -> float:
    return _LARGEST_BFLOAT16 if is_bfloat16(dtype) else float(np.finfo(dtype).max)


@composition
def _finite(x: Traced, nan: Any, posinf: Any, neginf: Any) -> Traced:
    if x.dtype not in FLOATS:
        return x
    # A 16-bit value that is still held in float32 may be past its own type's range.
    x, largest = cast(x, x.dtype), _largest(x.dtype)
    result = where(x != x, to(nan, x.dtype), x)
    result = where(x == math.inf, to(largest if posinf is None else posinf, x.dtype), result)
    return where(x == -math.inf, to(-largest if neginf is None else neginf, x.dtype), result)


@form("nan_to_num")
def _nan_to_num(
    x: Traced, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Traced:
    return into(None if copy else x, _finite(x, nan, posinf, neginf))


@composition
def _is_close(a: Any, b: Any, rtol: Any, atol: Any) -> Any:
    x, y = as_traced(a), as_traced(b)
    y = y * 1.0 if y.dtype not in FLOATS else y
    return ((abs(x - y) <= atol + rtol * abs(y)) & apply("isfinite", y)) | (x == y)


@form("isclose")
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Traced:
    close = _is_close(a, b, rtol, atol)
    return close | (apply("isnan", a) & apply("isnan", b)) if equal_nan else close


@form("sinc")
def _sinc(x: Traced) -> Any:
    angle = apply("multiply", math.pi, x)
    # The inner choice keeps 0 / 0 out of the gradient.
    safe = where(angle == 0, 1, angle)
    return where(angle == 0, 1, apply("sin", safe) / safe)


@form("angle")
def _angle(z: Traced, deg: bool = False) -> Traced:
    angle = apply("atan2", 0, z)
    return angle * (180 / math.pi) if deg else angle


@composition
def _first_true(default: Any, *pairs: Any) -> Traced:
    conditions, choices = pairs[::2], pairs[1::2]
    for place, condition in enumerate(map(as_traced, conditions)):
        if condition.dtype != BOOL:
            raise BadTypeError(
                f"np.select takes conditions of bool, but number {place + 1} is "
                f"{condition.dtype.name}. Compare it, as in x != 0."
            )
    dtype = result_type(default, *choices)
    result = to(default, dtype)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = where(condition, to(choice, dtype), result)
    return result


@form("select")
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Traced:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise BadValueError(
            f"np.select has {len(condlist)} conditions and {len(choicelist)} choices. Give one "
            "choice for each condition, and at least one."
        )
    return _first_true(
        default, *(operand for pair in zip(condlist, choicelist, strict=True) for operand in pair)
    )


@form("piecewise")
def _piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Any:
    """np.piecewise in NumPy's own calls, so that it runs on any stand-in, as its functions must."""
    given = condlist if type(condlist) in (list, tuple) else [condlist]
    masks = [np.not_equal(condition, 0) for condition in given]
    if len(funclist) == len(masks) + 1:
        masks.append(~reduce(operator.or_, masks))
    if len(funclist) != len(masks):
        raise BadValueError(
            f"np.piecewise has {len(masks)} conditions and {len(funclist)} functions. Give "
            "one function for each condition, and at most one more."
        )
    result = np.zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        is_function = callable(piece) and not hasattr(piece, "real")
        result[mask] = piece(x[mask], *args, **kw) if is_function else piece
    return result
