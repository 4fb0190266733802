"""A function as points, which lie densest where it bends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewise.quantization.schemes import Floats

Function: TypeAlias = Callable[[Floats], Floats]

MAX_POINTS = 2**15

_FIRST_POINTS = 1024
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# A jump is narrowed to this fraction of its position, or of the range where it lies at zero.
_NARROWEST, _NARROWEST_AT_ZERO = 2.0**-17, 2.0**-28


@dataclass(frozen=True)
class Curve:
    """Points in rising order of x. `resolved` is false if the function has more detail."""

    x: Floats
    y: Floats
    resolved: bool = True

    @property
    def low(self) -> float:
        return float(self.x[0])

    @property
    def high(self) -> float:
        return float(self.x[-1])

    def thinned(self, count: int) -> "Curve":
        """About `count` of the points, with both ends."""
        kept = np.unique(np.linspace(0, len(self.x) - 1, count).round().astype(int))
        return Curve(self.x[kept], self.y[kept], resolved=False)

    def turning_points(self) -> np.ndarray:
        """The indices at which the curve turns from rising to falling, or back."""
        moving = np.flatnonzero(np.diff(self.y))
        directions = np.sign(np.diff(self.y)[moving])
        return np.asarray(moving[1:][directions[1:] != directions[:-1]])


def scattered(low: float, high: float, count: int = _FIRST_POINTS) -> Floats:
    """Points that cover a range evenly but irregularly, so that no period can hide among them."""
    cells = np.arange(count)
    inside = (cells + (0.5 + cells * _GOLDEN_RATIO) % 1) / count
    return np.concatenate([[low], low + (high - low) * inside, [high]])


def sample(
    function: Function, start: Floats, accuracy: float, allowed: Function = np.asarray
) -> Curve:
    """Add points to `start` until straight lines between them are within `accuracy`.

    `allowed` moves a new point to the nearest one that is worth having.
    """
    x = np.unique(start)
    y = function(x)
    narrowest_at_zero = _NARROWEST_AT_ZERO * (x[-1] - x[0])
    while len(x) <= MAX_POINTS:
        middle = allowed((x[:-1] + x[1:]) / 2)
        value = function(middle)
        bends = np.abs(value - np.interp(middle, x, y)) > accuracy
        has_room = np.diff(x) > np.maximum(_NARROWEST * np.abs(middle), narrowest_at_zero)
        split = np.flatnonzero(bends & has_room & (middle > x[:-1]) & (middle < x[1:]))
        if not split.size:
            return Curve(x, y)
        x, y = np.insert(x, split + 1, middle[split]), np.insert(y, split + 1, value[split])
    return Curve(x, y, resolved=False)
