"""Windows as PyPTO writes them: a plain slice of a reshaped tensor, and concats of such slices."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from tilewise._errors import UnsupportedError
from tilewise.ir.axes import CONCAT, VIEW
from tilewise.ir.dtypes import Shape
from tilewise.ir.index_map import Box, IndexMap, indexing_axes
from tilewise.ir.node import Node
from tilewise.ops.along.registry import title_of
from tilewise.schedule.on_chip.windows import Window
from tilewise.schedule.on_chip.workload import Workload

# By the reference of pypto.concat.
_MOST_JOINED = 128


class NotASliceError(Exception):
    """A window runs backwards or transposed, or the parts of a tensor don't join by concats."""


def as_boxes(shape: Shape, windows: Sequence[tuple[Window, Shape]]) -> tuple[Shape, list[Box]]:
    """A shape for the tensor in which each window, over its extents, is a plain slice."""
    natural = (window.natural_shape(extents, math.prod(shape)) for window, extents in windows)
    for candidate in filter(None, (shape or (1,), *natural)):
        boxes = [box for window, extents in windows if (box := window.box(extents, candidate))]
        if len(boxes) == len(windows):
            return candidate, boxes
    raise NotASliceError


def joined(parts: Sequence[tuple[Box, str]], concat: Callable[[Sequence[str], int], str]) -> str:
    """The name of the whole that these named boxes make up."""
    if len(parts) == 1:
        return parts[0][1]
    for axis in range(len(parts[0][0])):
        slabs = list(_slabs(parts, axis))
        if len(slabs) > 1:
            names = [joined(slab, concat) for slab in slabs]
            while len(names) > 1:
                names[:_MOST_JOINED] = [concat(names[:_MOST_JOINED], axis)]
            return names[0]
    raise NotASliceError


def _slabs(parts: Sequence[tuple[Box, str]], axis: int) -> Iterator[list[tuple[Box, str]]]:
    """The parts between each two places along the axis that no part crosses."""
    slab: list[tuple[Box, str]] = []
    last = -1
    for box, name in sorted(parts, key=lambda part: part[0][axis].start):
        if slab and box[axis].start > last:
            yield slab
            slab = []
        slab.append((box, name))
        last = max(last, box[axis].last)
    yield slab


def refusal_of_rearranging(workload: Workload) -> UnsupportedError:
    """It names the op that is furthest from a plain slice."""
    oddities: dict[Node, int] = {}
    for node, part in workload.parts():
        if part.op == VIEW:
            maps = [part.attribute.source]
        elif part.op == CONCAT:
            maps = [index for own in part.attribute.parts for index in (own.source, own.target)]
        else:
            continue
        oddities[node] = max(oddities.get(node, 0), *map(_oddity, maps))
    node = max(oddities, key=oddities.__getitem__)
    return workload.refusal(
        node,
        f"{title_of(node)} moves elements in a way that PyPTO's view, reshape and concat can't. "
        "Do that step outside the kernel, and export the parts around it.",
    )


def _oddity(index: IndexMap) -> int:
    steps = [step for affine in index for _, step in affine.steps]
    is_turned = any(first >= second for first, second in pairwise(indexing_axes(index)))
    return 2 if is_turned or min(steps, default=1) < 0 else int(max(steps, default=1) > 1)
