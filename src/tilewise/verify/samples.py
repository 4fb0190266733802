"""Inputs for the ops and dtypes that are not swept whole. All are seeded."""

from typing import Any

import numpy as np

from tilewise.ir.dtypes import FLOAT64, FLOATS, Array, DType, unsigned_like
from tilewise.verify.boundaries import around, boundaries
from tilewise.verify.cases import Case
from tilewise.verify.ulps import format_of

_ONE = np.ones(1)


def every_value(dtype: DType) -> Array:
    """All values of a dtype of 8 or 16 bits."""
    return np.arange(256**dtype.itemsize).astype(unsigned_like(dtype)).view(dtype)


def special_values(dtype: DType) -> Array:
    if dtype not in FLOATS:
        limits = np.iinfo(dtype)
        near_ends = [limits.min, limits.min + 1, limits.max - 1, limits.max]
        return np.append(np.arange(-3, 66).astype(dtype), np.array(near_ends, dtype))
    format_ = format_of(dtype)
    ends = [format_.smallest_subnormal, format_.smallest_normal, format_.max]
    whole = 2.0**format_.nmant
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 10, whole, 2 * whole, *map(float, ends), np.inf, np.nan]
    return around(np.array(sizes), dtype, 1)


def structured_inputs(case: Case) -> list[Array]:
    """The boundaries of a unary op. For others, every combination of special values."""
    if case.op.arity == 1 and case.dtype in FLOATS:
        return [boundaries(case)]
    values = special_values(case.dtype)
    if case.op.arity > 2:
        values = values[::3]
    return [grid.ravel() for grid in np.meshgrid(*[values] * case.op.arity)]


@np.errstate(all="ignore")
def random_inputs(
    dtype: DType, arity: int, seed: int, size: int, landmarks: Array = _ONE
) -> list[Array]:
    """One batch of operands. Successive seeds take the families of inputs in turn.

    One family of a single float64 operand gathers around the landmarks.
    """
    draw = _Draw(dtype, seed, size)
    if dtype not in FLOATS:
        return [draw.integers() for _ in range(arity)]
    if arity == 1 and dtype == FLOAT64:
        return [_DOUBLES[seed % len(_DOUBLES)](draw, landmarks)]
    if arity == 1:
        return [(draw.moderate() if seed % 2 else draw.any_bits()).astype(dtype)]
    pair = [operand.astype(dtype) for operand in _PAIRS[seed % len(_PAIRS)](draw)]
    if arity == 2:
        return pair
    cancelling = draw.nudged(-pair[0] * pair[1])
    return [*pair, np.where(draw.signs() > 0, cancelling, draw.any_bits())]


class _Draw:
    """Random arrays of one length, for one dtype."""

    def __init__(self, dtype: DType, seed: int, size: int) -> None:
        self._dtype, self._size = dtype, size
        self._unsigned = unsigned_like(dtype)
        self._random = np.random.default_rng(seed)
        self.format: Any = format_of(dtype) if dtype in FLOATS else None
        # The digits of the type that the op computes in.
        self.digits = 53 if dtype == FLOAT64 else 24

    def uniform(self, low: float, high: float) -> Array:
        return self._random.uniform(low, high, self._size)

    def signs(self) -> Array:
        return self._random.integers(2, size=self._size, dtype=np.int8) * 2 - 1

    def any_bits(self) -> Array:
        count = 256**self._dtype.itemsize
        return self._random.integers(count, size=self._size, dtype=self._unsigned).view(self._dtype)

    def integers(self) -> Array:
        """Integers of every length in bits."""
        shifts = self._random.integers(8 * self._dtype.itemsize, size=self._size)
        values: Array = self.any_bits() >> shifts.astype(self._dtype)
        return values

    def sized(self, low: float, high: float) -> Array:
        """Floats of either sign, with exponents spread evenly over a range."""
        values: Array = np.exp2(self.uniform(low, high)) * self.signs()
        return values

    def moderate(self) -> Array:
        return self.sized(-12, 8)

    def special(self) -> Array:
        return self.among(special_values(self._dtype))

    def among(self, values: Array) -> Array:
        return self._random.choice(values, self._size)

    def near(self, values: Array) -> Array:
        """The values, moved by every relative distance down to none."""
        moved: Array = values * (1 + self.sized(-self.digits - 1, -1))
        return moved

    def nudged(self, values: Array) -> Array:
        """The values, each moved by a few floats."""
        steps = self._random.integers(-8, 9, self._size).astype(self._unsigned)
        bits: Array = values.astype(self._dtype).view(self._unsigned) + steps
        return bits.view(self._dtype)


def _table_edges(draw: _Draw, _: Array) -> Array:
    """A table is indexed by an input's leading bits, or by a multiple of 1 or ln 2 over 2**n."""
    steps = np.rint(draw.sized(0, 20)) * draw.among(np.array([1, np.log(2)]))
    leading_bits = np.ldexp(np.rint(draw.sized(12, 13)), np.rint(draw.sized(0, 10)).astype(int))
    multiples = steps / draw.among(2.0 ** np.arange(1, 14))
    return draw.nudged(np.where(draw.signs() > 0, multiples, leading_bits * 2.0**-12))


_DOUBLES = (
    lambda draw, _: draw.any_bits(),
    lambda draw, _: draw.moderate(),
    # From where x**2 vanishes beside x, to where 1 does.
    lambda draw, _: draw.sized(-60, 60),
    lambda draw, _: draw.uniform(0, 1),
    lambda draw, _: draw.uniform(-1, 1),
    lambda draw, _: draw.uniform(-4, 4),
    # Out to where the normal distribution vanishes, and to where exp2 does.
    lambda draw, _: draw.uniform(-40, 40),
    lambda draw, _: draw.uniform(-1080, 1080),
    lambda draw, _: draw.near(draw.signs()),
    lambda draw, _: draw.near(np.rint(draw.sized(0, 9)) / 2),
    lambda draw, _: draw.nudged(np.rint(draw.sized(0, 53)) * (np.pi / 4)),
    lambda draw, _: draw.sized(-1074, -960),
    lambda draw, landmarks: draw.near(draw.among(landmarks) * draw.signs()),
    _table_edges,
)


def _close_in_size(draw: _Draw) -> tuple[Array, Array]:
    first = draw.any_bits().astype(FLOAT64)
    return first, first * draw.sized(-draw.digits - 2, draw.digits + 2)


def _nearly_equal(draw: _Draw) -> tuple[Array, Array]:
    first = draw.any_bits().astype(FLOAT64)
    return first, draw.nudged(first * draw.signs())


def _power_in_range(draw: _Draw, base: Array) -> tuple[Array, Array]:
    """Powers from below the smallest float to above the largest."""
    base = np.abs(draw.nudged(base).astype(FLOAT64))
    lowest = draw.format.minexp - draw.format.nmant
    return base, draw.uniform(lowest - 2, draw.format.maxexp + 1) / np.log2(base)


def _complementary_logarithms(draw: _Draw) -> tuple[Array, Array]:
    """Their exponentials add up to about 1, where logaddexp cancels."""
    first = -np.abs(draw.sized(-20, 4))
    return first, np.log(-np.expm1(first)) * (1 + draw.sized(-draw.digits, -1))


def _at_an_end(draw: _Draw, exponent: int) -> tuple[Array, Array]:
    return draw.sized(exponent - 10, exponent), draw.sized(exponent - 10, exponent)


_PAIRS = (
    lambda draw: (draw.any_bits(), draw.any_bits()),
    lambda draw: (draw.moderate(), draw.moderate()),
    lambda draw: (draw.uniform(-4, 4), draw.uniform(-4, 4)),
    _close_in_size,
    _nearly_equal,
    lambda draw: (draw.special(), draw.any_bits()),
    lambda draw: (draw.any_bits(), draw.special()),
    lambda draw: _power_in_range(draw, draw.any_bits()),
    lambda draw: _power_in_range(draw, 1 + draw.sized(-draw.digits, 0)),
    lambda draw: (draw.moderate(), np.rint(draw.sized(0, 9)) / 2),
    lambda draw: (np.rint(draw.sized(0, draw.digits + 2)), np.rint(draw.sized(0, 12))),
    _complementary_logarithms,
    lambda draw: _at_an_end(draw, draw.format.minexp + 2),
    lambda draw: _at_an_end(draw, draw.format.maxexp),
)
PAIR_FAMILIES = len(_PAIRS)
