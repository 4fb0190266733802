"""The one way to cut an index space: row-major tiles, cut short at the edges."""

import math
from dataclasses import dataclass

from tilewise.ir.dtypes import Shape


@dataclass(frozen=True)
class TileGrid:
    shape: Shape
    tile: Shape

    @property
    def counts(self) -> Shape:
        """The number of tiles along each axis."""
        return tuple(-(-extent // step) for extent, step in zip(self.shape, self.tile, strict=True))

    @property
    def tile_count(self) -> int:
        return math.prod(self.counts)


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
