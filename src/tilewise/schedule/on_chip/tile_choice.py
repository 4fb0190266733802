"""The best tile that fits. Only tile shapes are searched, so a tensor's size costs no time."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import Shape
from tilewise.ir.size_arithmetic import ceiling
from tilewise.schedule.grid import TileGrid
from tilewise.schedule.on_chip.allocation import Allocation
from tilewise.targets.tile_rules import round_up

# A core is worth starting for this much data.
_BYTES_PER_CORE = 4096
# A tensor that keeps every core busy gets a tile that fills this much of the buffer.
_LEAST_FILL = 0.9
# What starting a tile and a row is taken to cost, in elements.
_TILE_COST = 512
_ROW_COST = 32
_CUTS_TRIED = 16


class DoesNotFitError(BadValueError):
    """A tile needs more on-chip memory than there is. The planner's one answer of no."""

    needed_bytes: int
    memory_bytes: int
    largest_tile: Shape | None


def _with(tile: Shape, axis: int, length: int) -> Shape:
    return (*tile[:axis], length, *tile[axis + 1 :])


@dataclass(frozen=True)
class Room:
    """An allocation, and the memory that it must keep within."""

    allocation: Allocation
    memory_bytes: int
    workspace_limit: int | None
    # The axes that no tile may cut.
    whole_axes: frozenset[int]

    @cached_property
    def _padding(self) -> int:
        program = self.allocation.program
        narrowest = min(
            (footprint.itemsize for footprint in program.footprints.values()), default=1
        )
        return ceiling(program.rules.alignment, narrowest) if program.rules.pads_tiles else 1

    def _padded(self, tile: Shape) -> Shape:
        return (*tile[:-1], round_up(tile[-1], self._padding))

    def fits(self, tile: Shape) -> bool:
        tile = self._padded(tile)
        if self.workspace_limit and self.allocation.workspace_bytes(tile) > self.workspace_limit:
            return False
        rules = self.allocation.program.rules
        if rules.max_reduced_bytes and any(
            footprint.size(tile, rules.alignment) > rules.max_reduced_bytes
            for footprint in self.allocation.reduced_footprints
        ):
            return False
        return self.allocation.peak_bytes(tile) <= self.memory_bytes

    def largest_tile(self, *limits: Shape) -> Shape | None:
        """The tile of most elements within any of these shapes. The first wins a tie."""
        tiles = (tile for limit in limits for tile in self._full_tiles(limit, unaligned_too=True))
        return max(tiles, key=math.prod, default=None)

    def best_tile(self, shape: Shape, limit: Shape) -> Shape | None:
        """The tile, within `limit` but for padding, with which the busiest core finishes first."""
        full = list(dict.fromkeys(self._full_tiles(limit)))
        if not full:
            return None
        rules = self.allocation.program.rules
        widest = max(self._itemsizes)
        cores = min(rules.cores, ceiling(math.prod(shape) * widest, _BYTES_PER_CORE))
        repeat = ceiling(rules.repeat_bytes, widest)

        def cost(tile: Shape) -> tuple[int, int]:
            count = TileGrid(shape, tile).tile_count
            work = math.prod(tile[:-1]) * (round_up(tile[-1], repeat) + _ROW_COST) + _TILE_COST
            return ceiling(count, cores) * work, count

        tiles = full + [self._evened(shape, tile, cores) for tile in full]
        if all(TileGrid(shape, tile).tile_count >= rules.cores for tile in full):
            tiles = [tile for tile in tiles if self._fill(tile) >= _LEAST_FILL] or tiles
        return min(map(self._padded, tiles), key=cost)

    @property
    def _itemsizes(self) -> set[int]:
        return {slot.footprint.itemsize for slot in self.allocation.slots} or {1}

    @property
    def _row_multiples(self) -> tuple[int, int]:
        """Row lengths that need no padding, and those that also fill each vector repeat."""
        rules, sizes = self.allocation.program.rules, self._itemsizes
        unpadded = ceiling(rules.alignment, min(sizes))
        return unpadded, math.lcm(unpadded, ceiling(rules.repeat_bytes, max(sizes)))

    def _fill(self, tile: Shape) -> float:
        reserved = self.allocation.reserved_bytes
        return (self.allocation.peak_bytes(tile) - reserved) / max(self.memory_bytes - reserved, 1)

    def _longest(self, tile: Shape, axis: int, limit: int) -> int:
        """The most that fits along one axis; 0 if nothing does."""
        return bisect.bisect_left(
            range(1, limit + 1), True, key=lambda length: not self.fits(_with(tile, axis, length))
        )

    def _full_tiles(self, limit: Shape, *, unaligned_too: bool = False) -> Iterator[Shape]:
        """Tiles with whole inner axes, one axis cut, and as much of the outer ones as fits."""
        inner = tuple(size if axis in self.whole_axes else 1 for axis, size in enumerate(limit))
        cuts = [axis for axis in range(len(limit)) if axis not in self.whole_axes]
        if not cuts and self.fits(inner):
            yield inner
        for axis in reversed(cuts):
            longest = self._longest(inner, axis, limit[axis])
            if not longest:
                return
            multiples = self._row_multiples if axis == len(limit) - 1 else (1,)
            lengths = _cut_lengths(limit[axis], longest, multiples)
            for length in [*lengths, longest] if unaligned_too else lengths:
                tile = _with(inner, axis, length)
                for outer in reversed(range(axis)):
                    tile = _with(tile, outer, self._longest(tile, outer, limit[outer]))
                yield tile
            if longest < limit[axis]:
                return
            inner = _with(inner, axis, longest)

    def _evened(self, shape: Shape, tile: Shape, cores: int) -> Shape:
        """The tile, shrunk until the last round of tiles occupies every core."""
        budget = round_up(TileGrid(shape, tile).tile_count, cores)
        for axis, extent in enumerate(shape):
            if axis in self.whole_axes:
                continue
            grid = TileGrid(shape, tile)
            pieces = budget // (grid.tile_count // grid.counts[axis])
            length = ceiling(extent, pieces)
            if axis == len(shape) - 1:
                length = round_up(length, self._row_multiples[0])
            tile = _with(tile, axis, min(length, tile[axis]))
        return tile


def _cut_lengths(extent: int, longest: int, multiples: tuple[int, ...]) -> list[int]:
    """Lengths that cut an axis into equal pieces, or that leave room for a few such rows."""
    fewest = ceiling(extent, longest)
    lengths = [extent]
    for multiple in multiples:
        even = (ceiling(extent, pieces) for pieces in range(fewest, fewest + _CUTS_TRIED))
        lengths += [round_up(length, multiple) for length in even]
        lengths += [longest // rows // multiple * multiple for rows in (1, 2, 3, 4)]
    return [length for length in dict.fromkeys(lengths) if 0 < length <= longest] or [longest]
