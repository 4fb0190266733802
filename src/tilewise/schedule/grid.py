"""The one way to cut an index space: row-major tiles, cut short at the edges."""

import itertools
import math
from dataclasses import dataclass

from tilewise.ir.dtypes import Shape


@dataclass(frozen=True)
class TileGrid:
    shape: Shape
    tile: Shape
    # The axis along which tiles follow each other.
    innermost: int = -1

    @property
    def counts(self) -> Shape:
        """The number of tiles along each axis."""
        return tuple(-(-extent // step) for extent, step in zip(self.shape, self.tile, strict=True))

    @property
    def tile_count(self) -> int:
        return math.prod(self.counts)

    @property
    def _inner_first(self) -> list[int]:
        first = self.innermost % len(self.shape)
        return [first, *(axis for axis in reversed(range(len(self.shape))) if axis != first)]

    def region(self, index: int) -> tuple[slice, ...]:
        """The elements of the tile with this number."""
        cuts, counts = {}, self.counts
        for axis in self._inner_first:
            index, place = divmod(index, counts[axis])
            step = self.tile[axis]
            cuts[axis] = slice(place * step, min(self.shape[axis], (place + 1) * step))
        return tuple(cuts[axis] for axis in range(len(cuts)))

    def index_of(self, region: tuple[slice, ...]) -> int:
        index = 0
        for axis in reversed(self._inner_first):
            index = index * self.counts[axis] + region[axis].start // self.tile[axis]
        return index

    def census(self) -> dict[Shape, int]:
        """How many tiles there are of each shape, full ones first."""
        lengths_by_axis = []
        for extent, step in zip(self.shape, self.tile, strict=True):
            full, rest = divmod(extent, step)
            lengths_by_axis.append([it for it in ((step, full), (rest, 1)) if all(it)])
        return {
            tuple(length for length, _ in choice): math.prod(count for _, count in choice)
            for choice in itertools.product(*lengths_by_axis)
        }


def leading_tile(shape: Shape, most_elements: int) -> Shape:
    """The largest tile that is one run in row-major order: (1, ..., 1, k, whole axes...)."""
    tile: list[int] = []
    for extent in reversed(shape):
        tile.append(max(1, min(extent, most_elements)))
        most_elements //= max(1, extent)
    return tuple(reversed(tile))


def deal(tile_count: int, hands: int) -> list[range]:
    """Consecutive runs of tiles, as even as can be, and none empty."""
    hands = min(hands, tile_count)
    return [
        range(tile_count * hand // hands, tile_count * (hand + 1) // hands) for hand in range(hands)
    ]
