"""cbrt.

A rough r near a**(-1/3) leaves a small h = 1 - a r**3, and cbrt(a) = a r**2 (1 - h)**(-2/3).
"""

import math

import numpy as np

from tilewise.ir.dtypes import INT32
from tilewise.ops.definitions import where
from tilewise.ops.numerics.exp import wide_exp
from tilewise.ops.numerics.fits import Fit, coefficients
from tilewise.ops.numerics.floats import fraction_bits, horner, two_product, with_sign_of
from tilewise.ops.numerics.log import wide_log
from tilewise.ops.numerics.tiers import FAST_BITS, Estimate, Tiers
from tilewise.ops.numerics.value import Value, fma, select
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import composition, register
from tilewise.ops.traced import Traced, apply

# A float's bits, read as a number, fall short of its logarithm to base 2 by up to this.
_SAG = 0.0861
# That happens once in a and three times in r**3. Centred, |h| stays under 2**(2 * _SAG) - 1.
_H_LIMIT = 0.13
# Newton's step doubles these bits, which is 6 more than float32 has.
_NEWTON_BITS = 15


def _rough_inverse_root(a: Value) -> Value:
    """A third of the negated logarithm, worked out on the top 32 bits."""
    shift = 8 * a.dtype.itemsize - 32
    octave, bias = 2 ** (fraction_bits(a.dtype) - shift), np.finfo(a.dtype).maxexp - 1
    top = (a.bits >> shift).to(INT32).to(a.dtype)
    inverse = fma(top, -1 / 3, octave * (4 * bias - 2 * _SAG) / 3)
    return (inverse.to(INT32).to(a.bits.dtype) << shift).view(a.dtype)


def _cbrt(x: Value, bits: int, newton_steps: int) -> Value:
    """The cube root of any float32 or float64."""
    digits = fraction_bits(x.dtype) + 1
    # From here up, the residual of a cube is normal.
    is_tiny = abs(x) < 2.0 ** (np.finfo(x.dtype).minexp + 2 * digits)
    a = abs(x) * select(is_tiny, 2.0 ** (3 * digits), x.like(1))
    r = _rough_inverse_root(a)
    square = r * r
    rough = a * square
    h = fma(-rough, r, 1)
    excess = h * horner(h, coefficients("cbrt/float32", bits))
    y = fma(rough, excess, rough)
    slope = fma(square, excess, square) * (1 / 3)  # 1 / (3 y**2)
    for _ in range(newton_steps):
        head, tail = two_product(y, y)
        y = fma(fma(-tail, y, fma(-head, y, a)), slope, y)
    size = y * select(is_tiny, 2.0**-digits, x.like(1))
    return select((a > 0) & (a < math.inf), with_sign_of(size, x), x)


def _wide_cbrt(x: Wide) -> Wide:
    size = wide_exp(wide_log(abs(x)) / 3)
    return size.times_sign_of(x).where((x.head == 0) | (abs(x.head) == math.inf), x)


def _composed_cbrt(x: Traced) -> Traced:
    """exp magnifies the rounding of the logarithm, and one step of Newton's takes that out."""
    rough = apply("exp", apply("log", abs(x)) / 3)
    size = rough + (abs(x) / (rough * rough) - rough) / 3
    return where((x == 0) | (abs(x) == math.inf), x, where(x < 0, -size, size))


register(
    "cbrt",
    "The cube root of x.",
    expand=Tiers(
        _wide_cbrt,
        float64=lambda x: _cbrt(x, FAST_BITS, newton_steps=2),
        high=lambda x: Estimate(_cbrt(x, _NEWTON_BITS, newton_steps=1)),
        fast=lambda x, bits: Estimate(_cbrt(x, bits, newton_steps=0)),
    ),
    reference=np.cbrt,
    precise=lambda mp, x: mp.sign(x) * mp.cbrt(abs(x)),
    derivative=lambda g, y, x: g / (3 * y) / y,
    fits={
        "cbrt/float32": Fit(
            lambda h: (h, 1, h),
            -_H_LIMIT,
            _H_LIMIT,
            {_NEWTON_BITS: 3, FAST_BITS: 5},
            of=lambda mp, h: mp.cbrt(1 - h) ** -2,
        )
    },
    definitions=(composition(_composed_cbrt),),
)
