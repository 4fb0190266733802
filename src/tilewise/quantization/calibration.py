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
    """The extremes of a tensor's finite values and, where that was measured, its largest shape."""

    low: float = math.inf
    high: float = -math.inf
    all_finite: bool = True
    shape: tuple[int, ...] = ()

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
