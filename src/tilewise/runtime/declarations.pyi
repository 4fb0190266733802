# Written by tools/write_declarations.py.
# fmt: off
from typing import Any

def abs(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The magnitude of x."""

def acos(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The inverse cosine of x."""

def acosh(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The inverse hyperbolic cosine of x."""

def add(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 + x2."""

def asin(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The inverse sine of x."""

def asinh(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The inverse hyperbolic sine of x."""

def atan(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The inverse tangent of x."""

def atan2(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The angle of the point (x2, x1), from -pi to pi."""

def atanh(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The inverse hyperbolic tangent of x."""

def bitwise_and(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The bitwise and of x1 and x2."""

def bitwise_invert(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x with every bit flipped; for bool, its logical not."""

def bitwise_left_shift(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 << x2. A distance past the width gives 0."""

def bitwise_or(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The bitwise or of x1 and x2."""

def bitwise_right_shift(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 >> x2. A distance past the width gives 0, or -1 for a negative x1."""

def bitwise_xor(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The bitwise xor of x1 and x2."""

def cbrt(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The cube root of x."""

def ceil(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x rounded up."""

def copysign(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The magnitude of x1 with the sign of x2."""

def cos(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The cosine of x."""

def cosh(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The hyperbolic cosine of x."""

def digamma(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The derivative of lgamma."""

def divide(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 / x2. Integers give float64."""

def duplicate(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """A copy of x."""

def equal(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 == x2."""

def erf(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The error function of x."""

def erfc(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """1 - erf(x), accurate for large x."""

def erfinv(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The inverse of erf."""

def exp(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """e to the power x."""

def exp2(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """2 to the power x."""

def expm1(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """exp(x) - 1, accurate near zero."""

def floor(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x rounded down."""

def floor_divide(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 / x2, rounded down."""

def fma(x1: Any, x2: Any, x3: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 * x2 + x3, rounded once."""

def fmod(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The remainder of x1 / x2, with the sign of x1."""

def gelu(x: Any, /, *, approximate: str = 'none', out: Any = None, precision: str | None = None) -> Any:
    """x times the normal distribution function of x, or with approximate="tanh" its tanh form."""

def greater(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 > x2."""

def greater_equal(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 >= x2."""

def hypot(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """sqrt(x1**2 + x2**2), without overflow."""

def isfinite(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """Whether x is neither infinite nor NaN."""

def isinf(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """Whether x is infinite."""

def isnan(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """Whether x is NaN."""

def less(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 < x2."""

def less_equal(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 <= x2."""

def lgamma(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The logarithm of the magnitude of the gamma function of x."""

def log(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The natural logarithm of x."""

def log10(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The logarithm of x to base 10."""

def log1p(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """log(1 + x), accurate near zero."""

def log2(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The logarithm of x to base 2."""

def log_ndtr(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """log(ndtr(x)), accurate in both tails."""

def logaddexp(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """log(exp(x1) + exp(x2)), without overflow."""

def logical_and(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The logical and of x1 and x2."""

def logical_not(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """Whether x is zero."""

def logical_or(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The logical or of x1 and x2."""

def logical_xor(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The logical xor of x1 and x2."""

def logit(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """log(x / (1 - x)), the inverse of sigmoid."""

def maximum(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The larger of x1 and x2. NaN passes on, and -0 is below +0."""

def minimum(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The smaller of x1 and x2. NaN passes on, and -0 is below +0."""

def multiply(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 * x2."""

def ndtr(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The standard normal distribution function of x."""

def ndtri(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The inverse of ndtr: the standard normal quantile of x."""

def negative(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """-x."""

def not_equal(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 != x2."""

def pow(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 to the power x2."""

def reciprocal(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """1 / x. Integers stay integers, as in NumPy."""

def relu(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The larger of x and +0. NaN passes on."""

def remainder(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The remainder of x1 / x2, with the sign of x2."""

def round(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x rounded to a whole number, ties to even."""

def rsqrt(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """1 / sqrt(x)."""

def sigmoid(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """1 / (1 + exp(-x))."""

def sign(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """-1, 0 or 1, as x is negative, zero or positive."""

def silu(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x * sigmoid(x)."""

def sin(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The sine of x."""

def sinh(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The hyperbolic sine of x."""

def softplus(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """log(1 + exp(x))."""

def sqrt(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The square root of x."""

def square(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x * x."""

def subtract(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 - x2."""

def tan(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The tangent of x."""

def tanh(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """The hyperbolic tangent of x."""

def trunc(x: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x rounded toward zero."""

def where(x1: Any, x2: Any, x3: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x2 where x1 is true, else x3."""

def xlogy(x1: Any, x2: Any, /, *, out: Any = None, precision: str | None = None) -> Any:
    """x1 * log(x2), and 0 where x1 is 0."""
