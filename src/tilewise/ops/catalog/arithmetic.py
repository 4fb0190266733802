"""Arithmetic that IEEE 754 or two's complement defines exactly."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from tilewise.ir.dtypes import BOOL, FLOAT32, FLOAT64
from tilewise.ir.primitives import Primitive
from tilewise.ops import promotion
from tilewise.ops.conversions import cast
from tilewise.ops.definitions import Tensor, has_sign_bit, require, where
from tilewise.ops.numerics.floats import copysign, two_sum
from tilewise.ops.numerics.rounding import convert, round_to_odd
from tilewise.ops.numerics.value import Value, fma, select, sqrt
from tilewise.ops.registry import HALF_BOUNDS, Definition, Goal, composition, identity, register
from tilewise.ops.traced import Traced, apply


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
        if not (math.isfinite(a) and math.isfinite(b)):
            return a * b + c
        if not math.isfinite(c):
            return c
        total = Fraction(a) * Fraction(b) + Fraction(c)
        try:
            # An exact zero takes its sign from the two terms.
            return float(total) if total else a * b + c
        except OverflowError:
            return math.inf if total > 0 else -math.inf

    return np.vectorize(exactly, otypes=[float])(a, b, c) if a.dtype.kind == "f" else a * b + c


def _sign(_: Goal, x: Value) -> Value:
    zero_or_nan = select(x == 0, 0, x)
    positive = select(x > 0, 1, zero_or_nan)
    return positive if x.dtype.kind == "u" else select(x < 0, -1, positive)


def _sign_by_comparisons(x: Tensor) -> Traced:
    return apply("subtract", cast(x > 0, x.dtype), cast(x < 0, x.dtype))


def _times_reciprocal(a: Tensor, b: Tensor) -> Traced:
    divisor = b.constant
    if divisor is None:
        return a * apply("reciprocal", b)
    require(np.all(divisor))
    return apply("multiply", a, 1 / divisor.astype(FLOAT64))


def _round_by_halves(x: Tensor) -> Traced:
    """One term steps at 1.5, 3.5, ... and the other just after 0.5, 2.5, ...: ties go to even."""
    half = x * 0.5
    return apply("floor", half + 0.25) + apply("ceil", half - 0.25)


def _trunc_by_floors(x: Tensor) -> Traced:
    return apply("floor", apply("relu", x)) - apply("floor", apply("relu", -x))


def _mirrored(other: str) -> Definition:
    return identity("round the other way, negated", lambda x: -apply(other, -x))


def _register_rounding(name: str, summary: str, ufunc: np.ufunc, definition: Definition) -> None:
    primitive = Primitive[ufunc.__name__.upper()]
    register(
        name,
        summary,
        rule=promotion.same,
        expand=lambda _, x: x.unary(primitive) if x.is_float else x,
        reference=lambda x: ufunc(x) if x.dtype.kind == "f" else x,
        definitions=(definition,),
        onnx=None if name == "trunc" else name.capitalize(),
        aten=f"{name}.default",
        ufunc=ufunc.__name__,
    )


_register_rounding("ceil", "x rounded up.", np.ceil, _mirrored("floor"))
_register_rounding("floor", "x rounded down.", np.floor, _mirrored("ceil"))
_register_rounding("trunc", "x rounded toward zero.", np.trunc, identity("Floor", _trunc_by_floors))
_register_rounding(
    "round",
    "x rounded to a whole number, ties to even.",
    np.rint,
    identity("Floor and Ceil of the half", _round_by_halves),
)

register(
    "add",
    "x1 + x2.",
    rule=promotion.same,
    expand=lambda _, a, b: a | b if a.dtype == BOOL else a + b,
    reference=np.add,
    derivative=lambda g, y, a, b: (g, g),
    onnx="Add",
    definitions=(identity("negate the second input", lambda a, b: a - b.negated(), integers=True),),
)
register(
    "subtract",
    "x1 - x2.",
    rule=promotion.signed_arithmetic,
    expand=lambda _, a, b: a - b,
    reference=np.subtract,
    derivative=lambda g, y, a, b: (g, -g),
    onnx="Sub",
    definitions=(identity("negate the second input", lambda a, b: a + b.negated(), integers=True),),
)
register(
    "multiply",
    "x1 * x2.",
    rule=promotion.same,
    expand=lambda _, a, b: a & b if a.dtype == BOOL else a * b,
    reference=np.multiply,
    derivative=lambda g, y, a, b: (g * b, g * a),
    onnx="Mul",
)
register(
    "divide",
    "x1 / x2. Integers give float64.",
    rule=promotion.true_division,
    expand=lambda _, a, b: a / b,
    reference=np.divide,
    derivative=lambda g, y, a, b: (g / b, -(g / b) * y),
    onnx="Div",
    definitions=(identity("multiply by the reciprocal", _times_reciprocal),),
)
register(
    "fma",
    "x1 * x2 + x3, rounded once.",
    arity=3,
    rule=promotion.arithmetic,
    expand=_fma,
    reference=_fma_reference,
    derivative=lambda g, y, a, b, c: (g * b, g * a, g),
    definitions=(composition(lambda a, b, c: a * b + c),),
    # Short of "exact", it is rounded to float32 first.
    half_bounds=dict.fromkeys(("fast", "high"), HALF_BOUNDS["high"]),
)
register(
    "negative",
    "-x.",
    rule=promotion.signed_arithmetic,
    expand=lambda _, x: -x,
    reference=np.negative,
    derivative=lambda g, y, x: -g,
    onnx="Neg",
    definitions=(
        identity("multiply by -1", lambda x: x * -1, integers=True),
        identity("subtract from 0", lambda x: 0 - x, integers=True),
    ),
    aten="neg",
)
register(
    "abs",
    "The magnitude of x.",
    rule=promotion.same,
    expand=lambda _, x: abs(x),
    reference=np.abs,
    derivative=lambda g, y, x: g * apply("sign", x),
    onnx="Abs",
    definitions=(
        identity("the larger of x and -x", lambda x: apply("maximum", x, -x), integers=True),
    ),
    aten="abs",
)
register(
    "sign",
    "-1, 0 or 1, as x is negative, zero or positive.",
    rule=promotion.signed_arithmetic,
    expand=_sign,
    reference=np.sign,
    onnx="Sign",
    definitions=(identity("two comparisons", _sign_by_comparisons),),
)
register(
    "copysign",
    "The magnitude of x1 with the sign of x2.",
    expand=lambda _, a, b: copysign(a, b),
    reference=np.copysign,
    derivative=lambda g, y, a, b: (g * apply("sign", a) * apply("sign", y), None),
    definitions=(
        composition(lambda a, b: where(has_sign_bit(b), -abs(a), abs(a)), without_bits=True),
    ),
    aten="copysign",
)
register(
    "square",
    "x * x.",
    rule=promotion.arithmetic,
    expand=lambda _, x: x * x,
    reference=np.square,
    derivative=lambda g, y, x: g * (2 * x),
)
register(
    "sqrt",
    "The square root of x.",
    expand=lambda _, x: sqrt(x),
    reference=np.sqrt,
    derivative=lambda g, y, x: g / (2 * y),
    onnx="Sqrt",
    definitions=(identity("a constant power", lambda x: x**0.5),),
    aten="sqrt",
)
register(
    "reciprocal",
    "1 / x. Integers stay integers, as in NumPy.",
    rule=promotion.arithmetic,
    expand=lambda _, x: 1 / x if x.is_float else select(abs(x) == 1, x, 0),
    reference=lambda x: 1 / x if x.dtype.kind == "f" else x * (np.abs(x) == 1),
    derivative=lambda g, y, x: -g * y * y,
    onnx="Reciprocal",
    ufunc="reciprocal",
    definitions=(
        identity("divide 1 by it", lambda x: 1 / x),
        identity("a constant power", lambda x: x**-1),
    ),
    aten="reciprocal",
)
register(
    "duplicate",
    "A copy of x.",
    rule=promotion.same,
    expand=lambda _, x: x,
    reference=np.copy,
    derivative=lambda g, y, x: g,
    ufunc="positive",
)
register(
    "hub",
    "x itself, with no copy. No rewrite looks through it.",
    rule=promotion.same,
    expand=lambda _, x: x.unary(Primitive.HUB),
    reference=np.asarray,
    derivative=lambda g, y, x: g,
    public=False,
)
