"""Comparisons, and the ops that choose between values."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.ir.dtypes import INT64, UINT64
from tilewise.ir.primitives import MASK
from tilewise.ops import promotion
from tilewise.ops.definitions import Tensor, clip_node
from tilewise.ops.numerics.floats import at_least, at_most
from tilewise.ops.numerics.value import Value, select
from tilewise.ops.registry import Definition, Goal, identity, register
from tilewise.ops.traced import Traced, apply


def _register_comparison(
    name: str, symbol: str, compare: Callable[[Any, Any], Any], onnx: str | None, mirror: str = ""
) -> None:
    def expand(_: Goal, a: Value, b: Value) -> Any:
        if a.dtype == b.dtype:
            return compare(a, b)
        # int64 against uint64: a negative value is below every unsigned one.
        negative, answer = (a < 0, compare(-1, 0)) if a.dtype == INT64 else (b < 0, compare(0, -1))
        return select(negative, answer, compare(a.view(UINT64), b.view(UINT64)))

    swapped = identity("swap the inputs", lambda a, b: apply(mirror, b, a), integers=True)
    register(
        name,
        f"x1 {symbol} x2.",
        arity=2,
        rule=promotion.comparison,
        expand=expand,
        reference=compare,
        definitions=(swapped,) if mirror else (),
        onnx=onnx,
        aten=compare.__name__,
        ufunc=name,
    )


_register_comparison("less", "<", operator.lt, "Less", mirror="greater")
_register_comparison("less_equal", "<=", operator.le, "LessOrEqual", mirror="greater_equal")
_register_comparison("greater", ">", operator.gt, "Greater", mirror="less")
_register_comparison("greater_equal", ">=", operator.ge, "GreaterOrEqual", mirror="less_equal")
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


def _extreme_identities(*, is_max: bool) -> tuple[Definition, ...]:
    def by_clip(x: Tensor, other: Tensor) -> Traced:
        bound = other.as_scalar(beside=x)
        if not is_max:
            return clip_node(x, None, bound)
        return apply("relu", x) if bound == 0 else clip_node(x, bound, None)

    def by_opposite(x: Tensor, other: Tensor) -> Traced:
        return -apply("minimum" if is_max else "maximum", -x, other.negated())

    def by_relu(x: Tensor, other: Tensor) -> Traced:
        # With the constant second, a huge one that never wins costs no digits.
        return x + apply("relu", other - x) if is_max else x - apply("relu", x - other)

    def data_first(formula: Callable[..., Traced]) -> Callable[..., Traced]:
        return lambda *pair: formula(
            *sorted(pair, key=lambda operand: operand.constant is not None)
        )

    return (
        identity("Clip, against a constant", data_first(by_clip)),
        identity("the other extreme of the negated inputs", data_first(by_opposite), integers=True),
        identity("Relu of the difference", data_first(by_relu)),
    )


register(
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
    definitions=_extreme_identities(is_max=False),
    onnx="Min",
    aten="minimum",
)
register(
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
    definitions=_extreme_identities(is_max=True),
    onnx="Max",
    aten="maximum",
)
register(
    "relu",
    "The larger of x and +0. NaN passes on.",
    rule=promotion.same,
    expand=lambda _, x: select(x <= 0, 0, x),
    reference=lambda x: np.where(x <= 0, np.zeros_like(x), x),
    derivative=lambda g, y, x: apply("where", x <= 0, 0, g),
    onnx="Relu",
    definitions=(
        identity("Clip at 0", lambda x: clip_node(x, 0, None)),
        identity("the mean of x and |x|", lambda x: (x + abs(x)) * 0.5),
    ),
    aten="relu",
)
register(
    "where",
    "x2 where x1 is true, else x3.",
    arity=3,
    rule=promotion.selection,
    expand=lambda _, condition, a, b: select(condition, a, b, attribute=MASK),
    reference=np.where,
    derivative=lambda g, y, c, a, b: (None, apply("where", c, g, 0), apply("where", c, 0, g)),
    onnx="Where",
)
