"""Arithmetic wider than float32, so that one algorithm serves several accuracies.

A `Wide` is a float64, or an unevaluated sum of two where more bits are asked for than one holds.
It knows the accuracy asked for, and picks its polynomials by it.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

from tilewise.ir.dtypes import FLOAT64
from tilewise.ops.numerics import value
from tilewise.ops.numerics.fits import coefficients
from tilewise.ops.numerics.floats import (
    flip_sign,
    ordered_two_sum,
    sign_bit,
    split_constant,
    two_product,
    two_sum,
)
from tilewise.ops.numerics.value import Number, Value, fma, literal

_SINGLE_WORD_BITS = 53

WideTerm: TypeAlias = "Wide | Value | Number"


@dataclass(frozen=True, eq=False)
class Wide:
    head: Value
    # None is zero. Infinities make a tail NaN, so double words serve finite results only.
    tail: Value | None
    bits: int

    @staticmethod
    def of(x: Value, bits: int) -> "Wide":
        return Wide(x.to(FLOAT64), None, bits)

    @property
    def is_double_word(self) -> bool:
        return self.bits > _SINGLE_WORD_BITS

    def like(self, term: WideTerm) -> "Wide":
        if isinstance(term, Wide):
            return term
        if isinstance(term, Value):
            return Wide(term, None, self.bits)
        if not (self.is_double_word and isinstance(term, Fraction)):
            return self.like(literal(term, FLOAT64))
        head, tail = split_constant(term, FLOAT64, 2)
        return Wide(literal(head, FLOAT64), literal(tail, FLOAT64), self.bits)

    def _renormalized(self, head: Value, tail: Value) -> "Wide":
        return Wide(*ordered_two_sum(head, tail), self.bits)

    def __add__(self, term: WideTerm) -> "Wide":
        other = self.like(term)
        if not self.is_double_word:
            return self.like(self.head + other.head)
        total, error = two_sum(self.head, other.head)
        for tail in (self.tail, other.tail):
            error = error if tail is None else error + tail
        return self._renormalized(total, error)

    def __mul__(self, term: WideTerm) -> "Wide":
        other = self.like(term)
        if not self.is_double_word:
            return self.like(self.head * other.head)
        product, error = two_product(self.head, other.head)
        for tail, head in ((self.tail, other.head), (other.tail, self.head)):
            error = error if tail is None else fma(tail, head, error)
        return Wide(product, error, self.bits)

    def __truediv__(self, term: WideTerm) -> "Wide":
        other = self.like(term)
        quotient = self.head / other.head
        if not self.is_double_word:
            return self.like(quotient)
        return self._renormalized(quotient, (self - other * quotient).head / other.head)

    def __neg__(self) -> "Wide":
        return Wide(-self.head, None if self.tail is None else -self.tail, self.bits)

    def __abs__(self) -> "Wide":
        return self.like(abs(self.head)) if self.tail is None else self.times_sign_of(self)

    def __sub__(self, term: WideTerm) -> "Wide":
        other = self.like(term)
        return self + -other if self.is_double_word else self.like(self.head - other.head)

    def __rsub__(self, term: WideTerm) -> "Wide":
        return self.like(term) - self

    def __rtruediv__(self, term: WideTerm) -> "Wide":
        return self.like(term) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def times_plus(self, factor: WideTerm, addend: WideTerm) -> "Wide":
        if self.is_double_word:
            return self * factor + addend
        return self.like(fma(self.head, self.like(factor).head, self.like(addend).head))

    def flip_sign(self, sign: Value) -> "Wide":
        tail = None if self.tail is None else flip_sign(self.tail, sign)
        return Wide(flip_sign(self.head, sign), tail, self.bits)

    def times_sign_of(self, other: "Wide") -> "Wide":
        return self.flip_sign(sign_bit(other.head))

    def sqrt(self) -> "Wide":
        root = value.sqrt(self.head)
        if not self.is_double_word:
            return self.like(root)
        residual = (self - self.like(root) * root).head
        return self._renormalized(root, value.select(root > 0, residual / (root + root), 0))

    def where(self, condition: Value, replacement: WideTerm) -> "Wide":
        """`replacement` where the condition holds, else self."""
        other = self.like(replacement)
        head = value.select(condition, other.head, self.head)
        if self.tail is None and other.tail is None:
            return self.like(head)
        tails = [head.like(0) if addend.tail is None else addend.tail for addend in (other, self)]
        return Wide(head, value.select(condition, *tails), self.bits)

    def at_most(self, limit: float) -> "Wide":
        """The smaller of this and the limit. A NaN passes."""
        return self.where(self.head > limit, limit)

    def at_least(self, limit: float) -> "Wide":
        return self.where(self.head < limit, limit)

    def polynomial(self, name: str) -> "Wide":
        *lower, highest = coefficients(name, self.bits)
        result = self.like(highest)
        for coefficient in reversed(lower):
            result = result.times_plus(self, coefficient)
        return result
