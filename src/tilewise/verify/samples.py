"""Inputs for the ops and dtypes that are not swept whole. All are seeded."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewise.ir.dtypes import FLOAT32, FLOAT64, FLOATS, UINT32, Array, DType, unsigned_like
from tilewise.ir.graph import Graph
from tilewise.ir.node import CONSTANT, constant_value
from tilewise.verify.cases import Case
from tilewise.verify.ulps import format_of

# On each side of a boundary: more than its rounding, or that of a square root of it, can move it.
_NEIGHBOURS = 4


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
    return _around(np.array(sizes), dtype, 1)


@np.errstate(all="ignore")
def boundaries(case: Case) -> Array:
    """The floats around each place where an algorithm may branch, or the result changes kind."""
    graphs = [case.expansion(precision) for precision in case.precisions]
    constants = np.abs([number for graph in graphs for number in _constants(graph)])
    # Up to 300, past where exp overflows or vanishes, by any of the three units below.
    halves = np.arange(1, 600) / 2
    places = [
        *(constants, np.sqrt(constants), 1 / constants, constants / 2, 1 - constants),
        *(halves, halves * np.pi / 2, halves * np.log(2)),
        *(2.0 ** np.arange(-149, 128, 0.5), np.array([0, np.inf, np.nan])),
        _changes_of_kind(case) if case.op.arity == 1 else np.array([]),
    ]
    return _around(np.concatenate(places), case.dtype, _NEIGHBOURS)


def _constants(graph: Graph) -> Iterator[float]:
    """Every constant, subroutines' too. An integer may be the bits of a float."""
    for node in graph.nodes:
        if isinstance(node.attribute, Graph):
            yield from _constants(node.attribute)
        elif node.op == CONSTANT:
            value = constant_value(node)
            yield float(value)
            if node.dtype.kind in "iu" and node.dtype.itemsize >= 4:
                yield float(value.view(f"f{node.dtype.itemsize}"))


def _changes_of_kind(case: Case) -> Array:
    """The float32 inputs at which the result becomes zero, subnormal, one, infinite or NaN."""
    format_ = format_of(case.dtype)
    tiniest = float(format_.smallest_subnormal)
    edges = [tiniest / 2, float(format_.smallest_normal), 1.0, float(format_.max), np.inf]

    def kinds(bits: Array) -> Array:
        reference = case.reference([bits.astype(UINT32).view(FLOAT32)])
        return np.asarray(np.searchsorted(edges, np.abs(reference.astype(FLOAT64))))

    step = 2**23
    grid = np.arange(0, 2**32, step)
    below: Array = grid[:-1][np.diff(kinds(grid)) != 0]
    while step := step // 2:
        below = np.where(kinds(below + step) == kinds(below), below + step, below)
    return below.astype(UINT32).view(FLOAT32).astype(FLOAT64)


@np.errstate(all="ignore")
def _around(values: Array, dtype: DType, reach: int) -> Array:
    """The values with both signs, and `reach` floats to either side of each."""
    unsigned = unsigned_like(dtype)
    bits = np.concatenate([values, -values]).astype(dtype).view(unsigned)
    steps = np.arange(-reach, reach + 1).astype(unsigned)
    return np.unique(bits[:, None] + steps).view(dtype)


def structured_inputs(case: Case) -> list[Array]:
    """The boundaries of a unary op. For others, every combination of special values."""
    if case.op.arity == 1 and case.dtype in FLOATS:
        return [boundaries(case)]
    values = special_values(case.dtype)
    if case.op.arity > 2:
        values = values[::3]
    return [grid.ravel() for grid in np.meshgrid(*[values] * case.op.arity)]


@np.errstate(all="ignore")
def random_inputs(dtype: DType, arity: int, seed: int, size: int) -> list[Array]:
    """One batch of operands. Successive seeds take the families of inputs in turn."""
    draw = _Draw(dtype, seed, size)
    if dtype not in FLOATS:
        return [draw.integers() for _ in range(arity)]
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

    def uniform(self, low: float, high: float) -> Array:
        return self._random.uniform(low, high, self._size)

    def signs(self) -> Array:
        return self._random.integers(2, size=self._size, dtype=np.int8) * 2 - 1

    def any_bits(self) -> Array:
        count = 256**self._dtype.itemsize
        return self._random.integers(count, size=self._size, dtype=self._unsigned).view(self._dtype)

    def integers(self) -> Array:
        """Of every length in bits."""
        shifts = self._random.integers(8 * self._dtype.itemsize, size=self._size)
        values: Array = self.any_bits() >> shifts.astype(self._dtype)
        return values

    def sized(self, low: float, high: float) -> Array:
        """Of either sign, with exponents spread evenly over a range."""
        values: Array = np.exp2(self.uniform(low, high)) * self.signs()
        return values

    def moderate(self) -> Array:
        return self.sized(-12, 8)

    def special(self) -> Array:
        return self._random.choice(special_values(self._dtype), self._size)

    def nudged(self, values: Array) -> Array:
        """A few floats away."""
        steps = self._random.integers(-8, 9, self._size).astype(self._unsigned)
        bits: Array = values.astype(self._dtype).view(self._unsigned) + steps
        return bits.view(self._dtype)


def _close_in_size(draw: _Draw) -> tuple[Array, Array]:
    first = draw.any_bits().astype(FLOAT64)
    return first, first * draw.sized(-26, 26)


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
    return first, np.log(-np.expm1(first)) * (1 + draw.sized(-24, -1))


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
    lambda draw: _power_in_range(draw, 1 + draw.sized(-24, 0)),
    lambda draw: (draw.moderate(), np.rint(draw.sized(0, 9)) / 2),
    lambda draw: (np.rint(draw.sized(0, 26)), np.rint(draw.sized(0, 12))),
    _complementary_logarithms,
    lambda draw: _at_an_end(draw, draw.format.minexp + 2),
    lambda draw: _at_an_end(draw, draw.format.maxexp),
)
PAIR_FAMILIES = len(_PAIRS)
