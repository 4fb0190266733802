"""Tables of points at which a function's value is a float, very nearly, and so needs no tail."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tilewise.ops.numerics.fits import Constants, Function, constants
from tilewise.ops.numerics.formats import DOUBLE, SINGLE
from tilewise.ops.numerics.value import Value, pick

# One point in 2**5 comes this near, in ULP, so the search stays close to where it starts.
_NEAR_ENOUGH = 2**-6
_STEP = 2**-12


def _anchor(mp: Any, function: Function, start: float, digits: int) -> tuple[Any, Any]:
    for distance in itertools.count():
        for side in (1, -1):
            point = mp.mpf(round(start / _STEP) + side * distance) * _STEP
            fraction, exponent = mp.frexp(function(mp, point))
            scaled = mp.ldexp(fraction, digits)
            if abs(scaled - mp.nint(scaled)) < _NEAR_ENOUGH:
                return point, mp.ldexp(mp.nint(scaled), exponent - digits)
    raise AssertionError


class Anchors(NamedTuple):
    name: str
    function: Function
    # Each point is within a few hundredths of one of these, where the function is not flat.
    starts: Sequence[float]

    def fits(self, *dtypes: str) -> dict[str, Constants]:
        def find(mp: Any, digits: int) -> list[Any]:
            return [word for at in self.starts for word in _anchor(mp, self.function, at, digits)]

        formats = {"float32": SINGLE, "float64": DOUBLE}
        return {
            f"{self.name}/{dtype}": Constants(partial(find, digits=formats[dtype].digits))
            for dtype in dtypes
        }

    def pick(self, index: Value, like: Value) -> tuple[Value, Value]:
        """The point that the index names, and the function's value there."""
        numbers = constants(f"{self.name}/{like.dtype.name}")
        return pick(index, numbers[::2], like.dtype), pick(index, numbers[1::2], like.dtype)
