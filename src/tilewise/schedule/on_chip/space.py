"""The index space of a pass, in no more axes than the chip has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewise.ir.dtypes import Shape


@dataclass(frozen=True)
class Space:
    original: Shape
    # For each axis on the chip, the original axes that are merged into it.
    groups: tuple[range, ...]

    @classmethod
    def whole(cls, shape: Shape) -> "Space":
        shape = shape or (1,)
        return cls(shape, tuple(range(axis, axis + 1) for axis in range(len(shape))))

    @property
    def shape(self) -> Shape:
        return self.view(self.original)

    def view(self, tensor: Shape) -> Shape:
        """The shape of a tensor in this space: 1 wherever it is broadcast."""
        sizes = (1,) * (len(self.original) - len(tensor)) + tensor
        return tuple(math.prod(sizes[group.start : group.stop]) for group in self.groups)

    def axes(self, tensor: Shape) -> int:
        """A bit mask of the axes that a tensor spans."""
        sizes = zip(self.view(tensor), self.shape, strict=True)
        return sum(1 << axis for axis, (size, extent) in enumerate(sizes) if size == extent)

    def merged(self, tensors: Sequence[Shape], max_rank: int) -> "Space":
        """Merge neighbouring axes, innermost first, until the rank is low enough or none can be."""
        space = self
        for axis in reversed(range(len(self.groups) - 1)):
            if len(space.groups) > max_rank and space._can_merge(axis, tensors):
                groups = space.groups
                both = range(groups[axis].start, groups[axis + 1].stop)
                space = Space(self.original, (*groups[:axis], both, *groups[axis + 2 :]))
        return space

    def _can_merge(self, axis: int, tensors: Sequence[Shape]) -> bool:
        """Every tensor must span both this axis and the next, or neither."""
        pair = slice(axis, axis + 2)
        return all(self.view(tensor)[pair] in (self.shape[pair], (1, 1)) for tensor in tensors)
