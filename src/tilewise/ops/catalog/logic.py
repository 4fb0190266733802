"""Logical and bitwise ops, and tests for special values."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.ir.dtypes import BOOL, unsigned_like
from tilewise.ops import promotion
from tilewise.ops.numerics.floats import is_nan
from tilewise.ops.numerics.value import Value, literal, select
from tilewise.ops.registry import Goal, Op, register


def _register_like_numpy(
    name: str,
    summary: str,
    rule: promotion.Rule,
    expand: Callable[..., Any],
    ufunc: np.ufunc,
    onnx: str | None,
) -> None:
    register(Op(name, summary, ufunc.nin, rule, expand, ufunc, onnx=onnx, ufunc=ufunc.__name__))


def _register_connective(word: str, combine: Callable[[Any, Any], Any]) -> None:
    for kind, rule, onnx in (
        ("logical", promotion.logical, word.capitalize()),
        ("bitwise", promotion.bitwise, f"Bitwise{word.capitalize()}"),
    ):
        name, summary = f"{kind}_{word}", f"The {kind} {word} of x1 and x2."
        _register_like_numpy(
            name, summary, rule, lambda _, a, b: combine(a, b), getattr(np, name), onnx
        )


def _distance(distance: Value) -> tuple[Value, Value]:
    """Whether a shift distance is below the width, and one that is."""
    width = 8 * distance.dtype.itemsize
    in_range = distance.view(unsigned_like(distance.dtype)) < width
    return in_range, select(in_range, distance, width - 1)


def _left_shift(_: Goal, x: Value, distance: Value) -> Value:
    in_range, safe = _distance(distance)
    return select(in_range, x << safe, 0)


def _right_shift(_: Goal, x: Value, distance: Value) -> Value:
    in_range, safe = _distance(distance)
    return x >> safe if x.dtype.kind == "i" else select(in_range, x >> safe, 0)


_register_connective("and", operator.and_)
_register_connective("or", operator.or_)
_register_connective("xor", operator.xor)
_register_like_numpy(
    "logical_not", "Whether x is zero.", promotion.logical, lambda _, x: ~x, np.logical_not, "Not"
)
_register_like_numpy(
    "bitwise_invert",
    "x with every bit flipped; for bool, its logical not.",
    promotion.bitwise,
    lambda _, x: ~x,
    np.invert,
    "BitwiseNot",
)
_register_like_numpy(
    "bitwise_left_shift",
    "x1 << x2. A distance past the width gives 0.",
    promotion.shift,
    _left_shift,
    np.left_shift,
    None,
)
_register_like_numpy(
    "bitwise_right_shift",
    "x1 >> x2. A distance past the width gives 0, or -1 for a negative x1.",
    promotion.shift,
    _right_shift,
    np.right_shift,
    None,
)
_register_like_numpy(
    "isfinite",
    "Whether x is neither infinite nor NaN.",
    promotion.predicate,
    lambda _, x: abs(x) < math.inf if x.is_float else literal(True, BOOL),
    np.isfinite,
    None,
)
_register_like_numpy(
    "isinf",
    "Whether x is infinite.",
    promotion.predicate,
    lambda _, x: abs(x) == math.inf if x.is_float else literal(False, BOOL),
    np.isinf,
    None,
)
_register_like_numpy(
    "isnan", "Whether x is NaN.", promotion.predicate, lambda _, x: is_nan(x), np.isnan, "IsNaN"
)
