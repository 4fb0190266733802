"""Min-max calibration: the range of each tensor, over all samples."""

import math
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from tilewise.ir.dtypes import Array

# Whatever a graph knows its tensors by: names, nodes or values.
Tensor = TypeVar("Tensor")
Range: TypeAlias = tuple[float, float]


@dataclass
class Observed:
    """The extremes of a tensor's finite values and, where that was measured, its largest shape.

    `set_by` are the first samples, by their places in the data, that reached `low` and `high`.
    """

    low: float = math.inf
    high: float = -math.inf
    all_finite: bool = True
    shape: tuple[int, ...] = ()
    set_by: tuple[int, ...] = ()

    def __or__(self, other: "Observed") -> "Observed":
        return Observed(
            min(self.low, other.low),
            max(self.high, other.high),
            self.all_finite and other.all_finite,
            max(self.shape, other.shape, key=math.prod),
            self.set_by + other.set_by,
        )

    @property
    def is_empty(self) -> bool:
        return self.low == math.inf

    @property
    def range(self) -> Range:
        return (0.0, 0.0) if self.is_empty else (self.low, self.high)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Calibration(dict[Tensor, Observed]):
    """What was seen of each tensor."""

    def observe(self, tensor: Tensor, values: Array) -> None:
        seen = self.setdefault(tensor, Observed())
        if not (finite := np.isfinite(values)).all():
            seen.all_finite, values = False, values[finite]
        if values.size:
            seen.low = min(seen.low, float(values.min()))
            seen.high = max(seen.high, float(values.max()))
