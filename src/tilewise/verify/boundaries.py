"""The inputs at which an algorithm may change course, or is hardest pressed."""

import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache

import mpmath
import numpy as np

from tilewise.ir.dtypes import FLOAT32, FLOAT64, FLOATS, Array, DType, unsigned_like
from tilewise.ir.graph import Graph
from tilewise.ir.node import CONSTANT, constant_value
from tilewise.verify.cases import Case
from tilewise.verify.ulps import format_of

# On each side of a boundary: more than its rounding, or that of a square root of it, can move it.
_NEIGHBOURS = 4


@np.errstate(all="ignore")
def boundaries(case: Case) -> Array:
    """The floats around each place where an algorithm may branch, or the result changes kind."""
    format_ = format_of(_searched_type(case))
    # Past where exp overflows or vanishes, by any of the three units below.
    halves = np.arange(1, 2 * (format_.maxexp + 172)) / 2
    places = [
        landmarks(case),
        *(halves, halves * np.pi / 2, halves * np.log(2)),
        2.0 ** np.arange(format_.minexp - format_.nmant, format_.maxexp, 0.5),
        np.array([0, np.inf, np.nan]),
        closest_to_right_angles() if case.dtype == FLOAT64 else np.array([]),
    ]
    return around(np.concatenate(places), case.dtype, _NEIGHBOURS)


@lru_cache(maxsize=1)
@np.errstate(all="ignore")
def landmarks(case: Case) -> Array:
    """The boundaries that are the op's own: from its code, and from its function."""
    if case.dtype not in FLOATS:
        return np.array([])
    graphs = [case.expansion(precision) for precision in case.precisions]
    constants = np.unique(
        np.abs([1.0, *(constant for graph in graphs for constant in _constants(graph))])
    )
    places = [constants, np.sqrt(constants), 1 / constants, constants / 2, 1 - constants]
    if case.op.arity == 1:
        # Most constants are coefficients, so these few get the same weight as all of those.
        changes = _changes_of_kind(case)
        places.append(np.resize(changes, max(len(changes), 5 * len(constants))))
    return np.concatenate(places)


def _searched_type(case: Case) -> DType:
    return FLOAT64 if case.dtype == FLOAT64 else FLOAT32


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
    """Where the result becomes zero, subnormal, one, infinite or NaN, or changes sign."""
    format_, dtype = format_of(case.dtype), _searched_type(case)
    tiniest = float(format_.smallest_subnormal)
    edges = [tiniest / 2, float(format_.smallest_normal), 1.0, float(format_.max), np.inf]

    def values(x: Array) -> Array:
        return case.reference([x]).astype(FLOAT64)

    digits, unsigned = format_of(dtype).nmant, unsigned_like(dtype)
    binades = np.arange(2 ** (8 * dtype.itemsize - digits), dtype=unsigned) << digits
    sizes = _changes(lambda x: np.searchsorted(edges, np.abs(values(x))), binades.view(dtype))
    # The gamma family has a zero beside each of its poles, the negative integers.
    fine = np.arange(1, 2**10, dtype=dtype) / 64
    signs = [_changes(lambda x: values(x) > 0, grid) for grid in (fine, -fine)]
    return np.concatenate([sizes, *signs]).astype(FLOAT64)


def _changes(kinds: Callable[[Array], Array], grid: Array) -> Array:
    """Where the kind changes, by bisection between neighbours of a grid whose bit patterns rise."""
    bits = grid.view(unsigned_like(grid.dtype))
    kind = kinds(grid)
    places = np.flatnonzero(kind[1:] != kind[:-1])
    below, above = bits[places], bits[places + 1]
    while np.any(above - below > 1):
        middle = below + (above - below) // 2
        is_same = kinds(middle.view(grid.dtype)) == kind[places]
        below, above = np.where(is_same, middle, below), np.where(is_same, above, middle)
    return below.view(grid.dtype)


@cache
def closest_to_right_angles() -> Array:
    """In each binade, the float64 values that come closest to a multiple of pi / 2.

    Their digits are denominators in the continued fraction of (the last place) / (pi / 2).
    """
    bits = 1300  # The 1024 of the range, and over twice the digits.
    with mpmath.workprec(bits):
        inverse = int(mpmath.ldexp(2 / mpmath.pi, bits))
    closest = []
    for last_place in range(-52, 1024 - 52):
        whole = 1 << (bits - last_place)
        a, b, before, digits = whole, inverse % whole, 0, 1
        while (following := a // b * digits + before) < 2**53:
            a, b, before, digits = b, a % b, digits, following
        closest += [math.ldexp(significand, last_place) for significand in (before, digits)]
    return np.array(closest)


@np.errstate(all="ignore")
def around(values: Array, dtype: DType, reach: int) -> Array:
    """The values with both signs, and `reach` floats to either side of each."""
    unsigned = unsigned_like(dtype)
    bits = np.concatenate([values, -values]).astype(dtype).view(unsigned)
    steps = np.arange(-reach, reach + 1).astype(unsigned)
    return np.unique(bits[:, None] + steps).view(dtype)
