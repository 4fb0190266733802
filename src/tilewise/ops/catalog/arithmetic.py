"""Arithmetic that IEEE 754 or two's complement defines exactly."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from tilewise.ir.dtypes import BOOL, FLOAT32, FLOAT64
from tilewise.ir.primitives import Primitive
from tilewise.ops import promotion
from tilewise.ops.numerics.floats import copysign, two_sum
from tilewise.ops.numerics.rounding import convert, round_to_odd
from tilewise.ops.numerics.value import Value, fma, select, sqrt
from tilewise.ops.registry import Goal, Op, register
from tilewise.ops.traced import apply


def _fma(goal: Goal, a: Value, b: Value, c: Value) -> Value:
    if not a.is_float:
        return a * b + c
    if not (goal.is_half and goal.precision == "exact"):
        return fma(a, b, c)
    # Alone among the arithmetic ops, fma suffers from rounding to float32 first.
    total, error = two_sum(a.to(FLOAT64) * b.to(FLOAT64), c.to(FLOAT64))
    return convert(round_to_odd(total, error), FLOAT32, "odd")


def _fma_reference(a: Any, b: Any, c: Any) -> Any:
    def exactly(a: Any, b: Any, c: Any) -> Any:
        rough = a * b + c
        if not math.isfinite(rough):
            return rough
        return float(Fraction(a) * Fraction(b) + Fraction(c)) or rough

    return np.vectorize(exactly, otypes=[float])(a, b, c) if a.dtype.kind == "f" else a * b + c


def _sign(_: Goal, x: Value) -> Value:
    zero_or_nan = select(x == 0, 0, x)
    positive = select(x > 0, 1, zero_or_nan)
    return positive if x.dtype.kind == "u" else select(x < 0, -1, positive)


def _register_rounding(name: str, summary: str, primitive: Primitive, ufunc: np.ufunc) -> None:
    register(
        Op(
            name,
            summary,
            arity=1,
            rule=promotion.same,
            expand=lambda _, x: x.unary(primitive) if x.is_float else x,
            reference=lambda x: ufunc(x) if x.dtype.kind == "f" else x,
            onnx=None if name == "trunc" else name.capitalize(),
            ufunc=ufunc.__name__,
        )
    )


_register_rounding("ceil", "x rounded up.", Primitive.CEIL, np.ceil)
_register_rounding("floor", "x rounded down.", Primitive.FLOOR, np.floor)
_register_rounding("trunc", "x rounded toward zero.", Primitive.TRUNC, np.trunc)
_register_rounding("round", "x rounded to a whole number, ties to even.", Primitive.RINT, np.rint)

register(
    Op(
        "add",
        "x1 + x2.",
        arity=2,
        rule=promotion.same,
        expand=lambda _, a, b: a | b if a.dtype == BOOL else a + b,
        reference=np.add,
        derivative=lambda g, y, a, b: (g, g),
        onnx="Add",
        ufunc="add",
    )
)
register(
    Op(
        "subtract",
        "x1 - x2.",
        arity=2,
        rule=promotion.signed_arithmetic,
        expand=lambda _, a, b: a - b,
        reference=np.subtract,
        derivative=lambda g, y, a, b: (g, -g),
        onnx="Sub",
        ufunc="subtract",
    )
)
register(
    Op(
        "multiply",
        "x1 * x2.",
        arity=2,
        rule=promotion.same,
        expand=lambda _, a, b: a & b if a.dtype == BOOL else a * b,
        reference=np.multiply,
        derivative=lambda g, y, a, b: (g * b, g * a),
        onnx="Mul",
        ufunc="multiply",
    )
)
register(
    Op(
        "divide",
        "x1 / x2. Integers give float64.",
        arity=2,
        rule=promotion.true_division,
        expand=lambda _, a, b: a / b,
        reference=np.divide,
        derivative=lambda g, y, a, b: (g / b, -(g / b) * y),
        onnx="Div",
        ufunc="divide",
    )
)
register(
    Op(
        "fma",
        "x1 * x2 + x3, rounded once.",
        arity=3,
        rule=promotion.arithmetic,
        expand=_fma,
        reference=_fma_reference,
        derivative=lambda g, y, a, b, c: (g * b, g * a, g),
    )
)
register(
    Op(
        "negative",
        "-x.",
        arity=1,
        rule=promotion.signed_arithmetic,
        expand=lambda _, x: -x,
        reference=np.negative,
        derivative=lambda g, y, x: -g,
        onnx="Neg",
        ufunc="negative",
    )
)
register(
    Op(
        "abs",
        "The magnitude of x.",
        arity=1,
        rule=promotion.same,
        expand=lambda _, x: abs(x),
        reference=np.abs,
        derivative=lambda g, y, x: g * apply("sign", x),
        onnx="Abs",
        ufunc="absolute",
    )
)
register(
    Op(
        "sign",
        "-1, 0 or 1, as x is negative, zero or positive.",
        arity=1,
        rule=promotion.signed_arithmetic,
        expand=_sign,
        reference=np.sign,
        onnx="Sign",
        ufunc="sign",
    )
)
register(
    Op(
        "copysign",
        "The magnitude of x1 with the sign of x2.",
        arity=2,
        rule=promotion.floating,
        expand=lambda _, a, b: copysign(a, b),
        reference=np.copysign,
        derivative=lambda g, y, a, b: (g * apply("sign", a) * apply("sign", y), None),
        ufunc="copysign",
    )
)
register(
    Op(
        "square",
        "x * x.",
        arity=1,
        rule=promotion.arithmetic,
        expand=lambda _, x: x * x,
        reference=np.square,
        derivative=lambda g, y, x: g * (2 * x),
        ufunc="square",
    )
)
register(
    Op(
        "sqrt",
        "The square root of x.",
        arity=1,
        rule=promotion.floating,
        expand=lambda _, x: sqrt(x),
        reference=np.sqrt,
        derivative=lambda g, y, x: g / (2 * y),
        onnx="Sqrt",
        ufunc="sqrt",
    )
)
register(
    Op(
        "reciprocal",
        "1 / x. Integers stay integers, as in NumPy.",
        arity=1,
        rule=promotion.arithmetic,
        expand=lambda _, x: 1 / x if x.is_float else select(abs(x) == 1, x, 0),
        reference=lambda x: 1 / x if x.dtype.kind == "f" else x * (np.abs(x) == 1),
        derivative=lambda g, y, x: -g * y * y,
        onnx="Reciprocal",
        ufunc="reciprocal",
    )
)
register(
    Op(
        "duplicate",
        "A copy of x.",
        arity=1,
        rule=promotion.same,
        expand=lambda _, x: x,
        reference=np.copy,
        derivative=lambda g, y, x: g,
        ufunc="positive",
    )
)
register(
    Op(
        "hub",
        "x itself, with no copy. No rewrite looks through it.",
        arity=1,
        rule=promotion.same,
        expand=lambda _, x: x.unary(Primitive.HUB),
        reference=np.asarray,
        derivative=lambda g, y, x: g,
        public=False,
    )
)
