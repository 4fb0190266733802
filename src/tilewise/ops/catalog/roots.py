"""rsqrt and hypot."""

import math

import numpy as np

from tilewise.ir.dtypes import FLOAT32
from tilewise.ir.node import Node, constant
from tilewise.ops.definitions import FILL_LIKE, where
from tilewise.ops.gradients import Direction
from tilewise.ops.numerics.floats import at_least, at_most, ordered_two_sum, two_product
from tilewise.ops.numerics.formats import DOUBLE, format_of
from tilewise.ops.numerics.tiers import Tiers
from tilewise.ops.numerics.value import Value, fma, select, sqrt
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import composition, register
from tilewise.ops.traced import Traced, apply


def _fast_rsqrt(x: Value, _: int = 0) -> Value:
    return 1 / sqrt(x)


def _high_rsqrt(x: Value) -> Value:
    """One step of Newton's. No part of its residual is subnormal, even where x is."""
    y = _fast_rsqrt(x)
    root, root_tail = two_product(x, y)
    residual = fma(-root_tail, y, fma(-root, y, 1))
    # Where y is zero or infinite the residual is NaN, and any positive number leaves y alone.
    return fma(y * 0.5, select(residual < 1, residual, 1), y)


def _either_is_infinite(x: Value, y: Value) -> Value:
    return (abs(x) == math.inf) | (abs(y) == math.inf)


def _wide_hypot(x: Wide, y: Wide) -> Wide:
    return x.times_plus(x, y * y).sqrt().where(_either_is_infinite(x.head, y.head), math.inf)


def _hypot(x: Value, y: Value, bits: int | None = None) -> Value:
    """sqrt(x**2 + y**2), scaled to near 1, where the squares are safe.

    With no bits given, the result is corrected to `high`.
    """
    form, is_longer = format_of(x), abs(x) > abs(y)
    longer, shorter = select(is_longer, x, y), select(is_longer, y, x)
    binade = (longer.bits & x.like(math.inf).bits).view(x.dtype)
    scale = at_most(at_least(binade, form.smallest_normal), 1 / form.smallest_normal)
    inverse = (x.like(1).bits - scale.bits + x.like(1).bits).view(x.dtype)
    a, b = longer * inverse, shorter * inverse
    if bits:
        root = sqrt(fma(a, a, b * b))
    else:
        (square, square_tail), (other, other_tail) = two_product(a, a), two_product(b, b)
        total, error = ordered_two_sum(square, other)
        root = sqrt(total)
        residual = fma(-root, root, total) + (error + (square_tail + other_tail))
        root = fma(residual / at_least(root, form.smallest_normal), 0.5, root)
    return select(_either_is_infinite(x, y), math.inf, root * scale)


def _hypot_gradient(g: Traced, _: Traced, a: Traced, b: Traced) -> tuple[Traced, Traced]:
    """(a, b) / hypot(a, b), and 0 at the origin, as for abs."""
    point = Direction.of(a, b)
    cosine = apply("rsqrt", 1 + point.ratio * point.ratio)
    return point.scaled(g * apply("sign", point.longer) * cosine)


def _composed_rsqrt(x: Traced) -> Traced:
    root = apply("sqrt", x)
    return Traced(Node(FILL_LIKE, root.dtype, (constant(1, FLOAT32), root.node))) / root


def _composed_hypot(a: Traced, b: Traced) -> Traced:
    larger, smaller = apply("maximum", abs(a), abs(b)), apply("minimum", abs(a), abs(b))
    ratio = where(larger == 0, 0, smaller / larger)
    is_infinite = (abs(a) == math.inf) | (abs(b) == math.inf)
    return where(is_infinite, math.inf, larger * apply("sqrt", ratio * ratio + 1))


register(
    "rsqrt",
    "1 / sqrt(x).",
    expand=Tiers(
        lambda x: 1 / x.sqrt(),
        _high_rsqrt,
        high=_high_rsqrt,
        fast=_fast_rsqrt,
        fast_float64=_fast_rsqrt,
    ),
    reference=lambda x: 1 / np.sqrt(x),
    precise=lambda mp, x: 1 / mp.sqrt(x),
    derivative=lambda g, y, x: g * (y * -0.5 * y * y),
    definitions=(composition(_composed_rsqrt),),
    aten="rsqrt",
)
register(
    "hypot",
    "sqrt(x1**2 + x2**2), without overflow.",
    expand=Tiers(
        _wide_hypot, _hypot, fast=_hypot, fast_float64=lambda x, y: _hypot(x, y, DOUBLE.fast_bits)
    ),
    reference=np.hypot,
    precise=lambda mp, a, b: mp.hypot(a, b),
    derivative=_hypot_gradient,
    definitions=(composition(_composed_hypot),),
    aten="hypot",
)
