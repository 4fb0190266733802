"""At "fast", an array over a Python number is two products. A division takes three times as long.

Which divisions these are follows from the graph alone, so the bits depend on no shape.
"""

import operator

from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.value import Value, fma, rare


def by_reciprocal(dividend: Value, divisor: Value) -> Value:
    """The reciprocal has two words, so a quotient that is a float comes out exactly."""
    form, rounded = format_of(divisor), 1 / divisor
    # A little too small, so that the rest has its sign too, and an infinity stays one.
    head = rounded * (1 - 2.0 ** (2 - form.digits))
    rest = fma(-head, divisor, 1) * rounded
    # Within this, both words of the reciprocal are normal numbers.
    largest = 2.0 ** (form.max_exponent // 2)
    is_moderate = (abs(divisor) < largest) & (abs(rounded) < largest)
    quotient = fma(dividend, head, dividend * rest)
    return rare(is_moderate, quotient, operator.truediv, dividend, divisor)
