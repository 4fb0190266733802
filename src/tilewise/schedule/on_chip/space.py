"""The index space of a pass, in no more axes than the chip has."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from tilewise.ir.dtypes import Shape
from tilewise.schedule.on_chip.windows import Window


@dataclass(frozen=True)
class Space:
    original: Shape
    # For each axis on the chip, the original axes that are merged into it.
    groups: tuple[range, ...]

    @classmethod
    def whole(cls, shape: Shape) -> "Space":
        return cls(shape, tuple(range(axis, axis + 1) for axis in range(len(shape))))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(self.original[axis] for axis in group) for group in self.groups)

    def axis_of(self, original: int) -> int:
        return next(axis for axis, group in enumerate(self.groups) if original in group)

    def window(self, original: Window) -> Window:
        """Along merged axes, it steps as along the innermost of them that is longer than 1."""
        strides = (
            next((original.strides[axis] for axis in group[::-1] if self.original[axis] > 1), 0)
            for group in self.groups
        )
        return original._replace(strides=tuple(strides))

    def axes(self, window: Window) -> int:
        """A bit mask of the axes that a window in this space spans."""
        pairs = enumerate(zip(window.strides, self.shape, strict=True))
        return sum(1 << axis for axis, (stride, extent) in pairs if stride or extent <= 1)

    def without_unit_rows(self) -> "Space":
        """With the last axes, as far as they have length 1, merged into the one before them."""
        last = max((axis for axis, size in enumerate(self.shape) if size != 1), default=0)
        rows = range(self.groups[last].start, len(self.original))
        return Space(self.original, (*self.groups[:last], rows))

    def merged(
        self, windows: Collection[Window], reduced: Collection[int], max_rank: int
    ) -> "Space":
        """Merge neighbouring axes, innermost first, until the rank is low enough or none can be."""
        space = self
        for axis in reversed(range(len(self.groups) - 1)):
            if len(space.groups) > max_rank and space._can_merge(axis, windows, reduced):
                groups = space.groups
                both = range(groups[axis].start, groups[axis + 1].stop)
                space = Space(self.original, (*groups[:axis], both, *groups[axis + 2 :]))
        return space

    def _can_merge(self, axis: int, windows: Collection[Window], reduced: Collection[int]) -> bool:
        """Every window must step through this axis and the next as through one."""
        outer, inner = self.shape[axis : axis + 2]
        if min(outer, inner) <= 1:
            return True
        strides = (self.window(window).strides for window in windows)
        is_reduced = any(self.axis_of(own) in (axis, axis + 1) for own in reduced)
        return not is_reduced and all(own[axis] == own[axis + 1] * inner for own in strides)
