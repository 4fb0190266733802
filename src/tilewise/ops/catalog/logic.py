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
from tilewise.ops.registry import Definition, Goal, identity, register
from tilewise.ops.traced import Traced, apply


def _register_connective(
    word: str, combine: Callable[[Any, Any], Any], *logical: Definition
) -> None:
    for kind, rule, onnx, definitions in (
        ("logical", promotion.logical, word.capitalize(), logical),
        ("bitwise", promotion.bitwise, f"Bitwise{word.capitalize()}", ()),
    ):
        register(
            f"{kind}_{word}",
            f"The {kind} {word} of x1 and x2.",
            rule=rule,
            expand=lambda _, a, b: combine(a, b),
            reference=getattr(np, f"{kind}_{word}"),
            definitions=definitions,
            onnx=onnx,
            aten=f"{kind}_{word}",
        )


def _or_by_and(a: Traced, b: Traced) -> Traced:
    neither = apply("logical_and", apply("logical_not", a), apply("logical_not", b))
    return apply("logical_not", neither)


def _distance(distance: Value) -> tuple[Value, Value]:
    """Whether a shift distance is below the width, and the distance held below the width."""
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
_register_connective("or", operator.or_, identity("Not and And", _or_by_and, integers=True))
_register_connective("xor", operator.xor)
register(
    "logical_not",
    "Whether x is zero.",
    rule=promotion.logical,
    expand=lambda _, x: ~x,
    reference=np.logical_not,
    onnx="Not",
    aten="logical_not",
)
register(
    "bitwise_invert",
    "x with every bit flipped; for bool, its logical not.",
    rule=promotion.bitwise,
    expand=lambda _, x: ~x,
    reference=np.invert,
    onnx="BitwiseNot",
    aten="bitwise_not",
)
register(
    "bitwise_left_shift",
    "x1 << x2. A distance past the width gives 0.",
    rule=promotion.shift,
    expand=_left_shift,
    reference=np.left_shift,
    aten="bitwise_left_shift",
)
register(
    "bitwise_right_shift",
    "x1 >> x2. A distance past the width gives 0, or -1 for a negative x1.",
    rule=promotion.shift,
    expand=_right_shift,
    reference=np.right_shift,
    aten="bitwise_right_shift",
)
register(
    "isfinite",
    "Whether x is neither infinite nor NaN.",
    rule=promotion.predicate,
    expand=lambda _, x: abs(x) < math.inf if x.is_float else literal(True, BOOL),
    reference=np.isfinite,
)
register(
    "isinf",
    "Whether x is infinite.",
    rule=promotion.predicate,
    expand=lambda _, x: abs(x) == math.inf if x.is_float else literal(False, BOOL),
    reference=np.isinf,
    aten="isinf",
)
register(
    "isnan",
    "Whether x is NaN.",
    rule=promotion.predicate,
    expand=lambda _, x: is_nan(x),
    reference=np.isnan,
    onnx="IsNaN",
    aten="isnan",
)
