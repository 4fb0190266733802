"""How the algorithms of one transcendental op make up its three precisions.

Every such op has one `general` algorithm in wide arithmetic that is right on every input. It may
also have float32 algorithms for `high` and `fast`, which handle ordinary inputs only and leave the
rest to the general one, on the rare path.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from tilewise._errors import UnsupportedError
from tilewise.ir.dtypes import FLOAT32, FLOAT64, INT32
from tilewise.ops.numerics.floats import ordered_two_sum
from tilewise.ops.numerics.formats import DOUBLE, SINGLE
from tilewise.ops.numerics.rounding import convert, narrow, round_to_odd, widen
from tilewise.ops.numerics.value import Value, rare
from tilewise.ops.numerics.wide import Wide
from tilewise.ops.registry import Goal

# The bits of relative accuracy that each use asks of its polynomials. The first three are worth
# half a float16 ULP, and 2 and 1/4 float32 ULP, which leaves the rest of each bound to rounding.
# Screening leaves one input in 2**15 in doubt; that deciding is enough is what a sweep shows.
HALF_BITS = 12
FAST_BITS = 23
HIGH_BITS = 26
SCREENING_BITS = 40
DECIDING_BITS = 70

# The screening fits all have 3 bits to spare, which covers a chain of them.
_SCREENING_ERROR = 2.0**-SCREENING_BITS


class Estimate(NamedTuple):
    """A float32 algorithm's result, and the lanes in which it holds (None: all of them)."""

    value: Value
    ordinary: Value | None = None


class Screened(NamedTuple):
    """A result in float64, good to SCREENING_BITS where `ordinary` holds (None: everywhere)."""

    value: Value
    # Signs and special cases cost half as much after the rounding to float32.
    finish: Callable[[Value], Value] = lambda rounded: rounded
    ordinary: Value | None = None


@dataclass(frozen=True)
class Tiers:
    """An op's expansion, given its algorithms."""

    general: Callable[..., Wide]
    # (*operands): `high` in float64, on every input.
    float64: Callable[..., Value]
    # (*operands)
    high: Callable[..., Estimate | Value] | None = None
    # (*operands, bits)
    fast: Callable[..., Estimate | Value] | None = None
    # (*operands), on every input.
    fast_float64: Callable[..., Value] | None = None
    # (x): a cheaper first try at `exact` in float32 than the general algorithm is.
    exact: Callable[[Value], Screened] | None = None

    def __call__(self, goal: Goal, *operands: Value) -> Value:
        if goal.precision == "exact":
            return self._exact(goal, *operands)
        if goal.dtype == FLOAT64:
            if goal.precision == "fast" and self.fast_float64:
                return self.fast_float64(*operands)
            return self.float64(*operands)
        if goal.precision == "fast" and self.fast:
            estimate = self.fast(*operands, HALF_BITS if goal.is_half else FAST_BITS)
        elif self.high:
            estimate = self.high(*operands)
        else:
            return self._everywhere(*operands)
        if isinstance(estimate, Value):
            return estimate
        if estimate.ordinary is None:
            return estimate.value
        return rare(estimate.ordinary, estimate.value, self._everywhere, *operands)

    def _everywhere(self, *operands: Value) -> Value:
        return self.general(*(Wide.of(x, HIGH_BITS) for x in operands)).head.to(FLOAT32)

    def _exact(self, goal: Goal, *operands: Value) -> Value:
        """Evaluate in float64, and again in double words where the rounding is in doubt."""
        if goal.dtype == FLOAT64 or len(operands) > 1:
            refuse_exact(goal)
        if self.exact and not goal.is_half:
            rounded, settled = _screen_by_bits(self.exact(*operands))
        else:
            y = self.general(Wide.of(operands[0], SCREENING_BITS)).head
            rounded, settled = _screen_half(y, goal) if goal.is_half else _screen(y)

        def decide(x: Value) -> Value:
            result = self.general(Wide.of(x, DECIDING_BITS))
            assert result.tail is not None
            odd = round_to_odd(*ordered_two_sum(result.head, result.tail))
            return convert(odd, FLOAT32, "odd" if goal.is_half else "rint")

        return rare(settled, rounded, decide, *operands)


@dataclass(frozen=True)
class Native:
    """An expansion that computes in its operands' own dtype, on every input. It has no `exact`."""

    high: Callable[..., Value]
    fast: Callable[..., Value] | None = None

    def __call__(self, goal: Goal, *operands: Value) -> Value:
        if goal.precision == "exact":
            refuse_exact(goal)
        return (self.fast if goal.precision == "fast" and self.fast else self.high)(*operands)


def refuse_exact(goal: Goal) -> NoReturn:
    raise UnsupportedError(f'has no precision="exact" in {goal.dtype.name}. Use "high" for it.')


def _screen(y: Value) -> tuple[Value, Value]:
    """y in float32, and whether both ends of its error interval round alike."""
    inner, outer = ((y * (1 + side * _SCREENING_ERROR)).to(FLOAT32) for side in (-1, 1))
    return inner, inner.bits == outer.bits


def _screen_by_bits(y: Screened) -> tuple[Value, Value]:
    """As `_screen`, but from how near the bits that rounding drops are to a half.

    A subnormal float32 drops more bits, so there only the sweep shows that the result is right.
    """
    dropped, doubt = 2 ** (DOUBLE.digits - SINGLE.digits), 2 ** (DOUBLE.digits - SCREENING_BITS)
    settled = (y.value.bits.to(INT32) + (doubt - dropped // 2)) & (dropped - 2 * doubt) > 0
    return y.finish(y.value.to(FLOAT32)), settled if y.ordinary is None else settled & y.ordinary


def _screen_half(y: Value, goal: Goal) -> tuple[Value, Value]:
    """Going through float32 is harmless unless it lands on a 16-bit tie, which ends in zeros."""
    rounded = y.to(FLOAT32)
    is_inexact = abs(widen(narrow(rounded, goal.dtype)) - rounded) > 0
    # float16 drops 13 bits, so its ties end in 12 zeros. Those of bfloat16 end in more.
    return rounded, ~(is_inexact & (rounded.bits & 0xFFF == 0))


def in_both_widths(
    general: Callable[[Wide], Wide],
    high: Callable[[Value], Value],
    fast: Callable[[Value, int], Value],
    exact: Callable[[Value], Screened] | None = None,
) -> Tiers:
    """For algorithms that serve float32 and float64 alike, on every input."""
    return Tiers(general, high, high, fast, lambda x: fast(x, DOUBLE.fast_bits), exact)
