"""At "fast", float64 over a Python number is two products. A division takes three times as long.

Which divisions these are follows from the graph alone, so the bits depend on no shape.
"""

import operator

from tilewise.ops.numerics.value import Value, fma, rare

# Within these, both words of the reciprocal are normal numbers.
_LARGEST_DIVISOR = 2.0**500


def by_reciprocal(dividend: Value, divisor: Value) -> Value:
    """The reciprocal has two words, so a quotient that is a float comes out exactly."""
    rounded = 1 / divisor
    # A little too small, so that the rest has its sign too, and an infinity stays one.
    head = rounded * (1 - 2.0**-51)
    rest = fma(-head, divisor, 1) * rounded
    is_moderate = (abs(divisor) < _LARGEST_DIVISOR) & (abs(rounded) < _LARGEST_DIVISOR)
    quotient = fma(dividend, head, dividend * rest)
    return rare(is_moderate, quotient, operator.truediv, dividend, divisor)
