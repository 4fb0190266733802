"""Comparisons, and the ops that choose between values."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.ir.dtypes import INT64, UINT64
from tilewise.ops import promotion
from tilewise.ops.numerics.floats import at_least, at_most
from tilewise.ops.numerics.value import Value, select
from tilewise.ops.registry import Goal, Op, register
from tilewise.ops.traced import Traced, apply


def _register_comparison(
    name: str, symbol: str, compare: Callable[[Any, Any], Any], onnx: str | None
) -> None:
    def expand(_: Goal, a: Value, b: Value) -> Any:
        if a.dtype == b.dtype:
            return compare(a, b)
        # int64 against uint64: a negative value is below every unsigned one.
        negative, answer = (a < 0, compare(-1, 0)) if a.dtype == INT64 else (b < 0, compare(0, -1))
        return select(negative, answer, compare(a.view(UINT64), b.view(UINT64)))

    summary = f"x1 {symbol} x2."
    register(Op(name, summary, 2, promotion.comparison, expand, compare, onnx=onnx, ufunc=name))


_register_comparison("less", "<", operator.lt, "Less")
_register_comparison("less_equal", "<=", operator.le, "LessOrEqual")
_register_comparison("greater", ">", operator.gt, "Greater")
_register_comparison("greater_equal", ">=", operator.ge, "GreaterOrEqual")
_register_comparison("equal", "==", operator.eq, "Equal")
_register_comparison("not_equal", "!=", operator.ne, None)


def _minimum(goal: Goal, a: Value, b: Value) -> Value:
    if not a.is_float:
        return at_most(a, b)
    # The two orders differ only for a NaN or opposite zeros, where their union is right.
    return (at_most(a, b).bits | at_most(b, a).bits).view(a.dtype)


def _maximum(goal: Goal, a: Value, b: Value) -> Value:
    return -_minimum(goal, -a, -b) if a.is_float else at_least(a, b)


def _shared_gradient(g: Traced, a: Traced, b: Traced, a_loses: Traced, b_loses: Traced) -> Any:
    """As in PyTorch, two arrays share a tie, and an array on a scalar bound takes it all."""
    share = g if a.weak or b.weak else apply("where", a == b, g / 2, g)
    return apply("where", a_loses, 0, share), apply("where", b_loses, 0, share)


register(
    Op(
        "minimum",
        "The smaller of x1 and x2. NaN passes on, and -0 is below +0.",
        arity=2,
        rule=promotion.same,
        expand=_minimum,
        reference=lambda a, b: np.where(
            (a == b) & np.signbit(a), a, np.where(a == b, b, np.minimum(a, b))
        ),
        derivative=lambda g, y, a, b: _shared_gradient(g, a, b, a > b, a < b),
        ufunc="minimum",
    )
)
register(
    Op(
        "maximum",
        "The larger of x1 and x2. NaN passes on, and -0 is below +0.",
        arity=2,
        rule=promotion.same,
        expand=_maximum,
        reference=lambda a, b: np.where(
            (a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b))
        ),
        derivative=lambda g, y, a, b: _shared_gradient(g, a, b, a < b, a > b),
        ufunc="maximum",
    )
)
register(
    Op(
        "relu",
        "The larger of x and +0. NaN passes on.",
        arity=1,
        rule=promotion.same,
        expand=lambda _, x: select(x <= 0, 0, x),
        reference=lambda x: np.where(x <= 0, np.zeros_like(x), x),
        derivative=lambda g, y, x: apply("where", x <= 0, 0, g),
        onnx="Relu",
    )
)
register(
    Op(
        "where",
        "x2 where x1 is true, else x3.",
        arity=3,
        rule=promotion.selection,
        expand=lambda _, condition, a, b: select(condition, a, b),
        reference=np.where,
        derivative=lambda g, y, c, a, b: (None, apply("where", c, g, 0), apply("where", c, 0, g)),
        onnx="Where",
    )
)
