"""Polynomials so long that Horner's rule, one step after another, would leave the CPU waiting."""

from collections.abc import Sequence
from fractions import Fraction

from tilewise.ops.numerics.fits import coefficients
from tilewise.ops.numerics.floats import horner
from tilewise.ops.numerics.value import Value, fma
from tilewise.ops.numerics.wide import Wide

# These lowest terms make most of the rounding error, which Horner's rule keeps smallest.
_SINGLE_STEPS = 3
# With fewer terms, the product that gives x**2 costs more than the shorter wait saves.
_FEWEST_TERMS = 9


def long_polynomial(x: Value, name: str, bits: int) -> Value:
    """As `fits.polynomial`, but with the terms in pairs, which shortens the chain."""
    return _in_pairs(x, coefficients(f"{name}/{x.dtype.name}", bits))


def wide_long_polynomial(x: Wide, name: str) -> Wide:
    """As `Wide.polynomial`. Double words have enough independent work as they are."""
    if x.is_double_word:
        return x.polynomial(name)
    return x.like(_in_pairs(x.head, coefficients(name, x.bits)))


def _in_pairs(x: Value, terms: Sequence[Fraction]) -> Value:
    """Two terms a step: Horner's rule in x**2, on lines in x."""
    if len(terms) < _FEWEST_TERMS:
        return horner(x, terms)
    result, *lines = reversed(
        [horner(x, terms[start : start + 2]) for start in range(_SINGLE_STEPS, len(terms), 2)]
    )
    for line in lines:
        result = fma(result, x * x, line)
    for term in reversed(terms[:_SINGLE_STEPS]):
        result = fma(result, x, term)
    return result
