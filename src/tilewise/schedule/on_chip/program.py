"""The tile program: what a core does to each tile, before it is ordered or given addresses."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilewise.ir.axes import REDUCE, Combine
from tilewise.ir.dtypes import FLOATS, INT64, Array, DType, Shape
from tilewise.ir.graph import topological_order
from tilewise.ir.node import CONSTANT, INPUT, Node, constant_value
from tilewise.ops.traced import CAST
from tilewise.schedule.on_chip.windows import Window
from tilewise.targets.tile_rules import TileOp, TileRules, Workspace, round_up

# Spreads a scalar, or a tile that spans fewer axes, over the axes in its attribute.
FILL = "fill"
# Each element's own index: the offset that the window in its attribute has there.
COUNT = "count"
# Combines a tile's reduction with those of the tiles before it along the reduced axis.
ACCUMULATE = "accumulate"
# What a target file calls each reduction. Its node is a REDUCE along an axis of the pass.
REDUCTION_NAMES = {
    Combine.ADD: "sum",
    Combine.MULTIPLY: "prod",
    Combine.MAX: "max",
    Combine.MIN: "min",
}

# One node's op, applied to arrays. The floor above supplies it, from Tilewise's own kernels.
Evaluate: TypeAlias = Callable[[Node, Sequence[Array]], Array]


class Footprint(NamedTuple):
    """All that decides the size of a value's buffer, whatever the tile."""

    itemsize: int
    # A bit mask of the axes that it spans. Along the others it is broadcast.
    axes: int

    def shape(self, tile: Shape) -> Shape:
        return tuple(size if self.axes >> axis & 1 else 1 for axis, size in enumerate(tile))

    def pitch(self, tile: Shape, alignment: int) -> int:
        """The bytes from one row to the next."""
        row = tile[-1] if self.axes >> (len(tile) - 1) & 1 else 1
        return round_up(row * self.itemsize, alignment)

    def size(self, tile: Shape, alignment: int) -> int:
        size = self.pitch(tile, alignment)
        for axis in range(len(tile) - 1):
            if self.axes >> axis & 1:
                size *= tile[axis]
        return size

    def holds(self, other: "Footprint") -> bool:
        return self.itemsize >= other.itemsize and not other.axes & ~self.axes

    def joined(self, other: "Footprint") -> "Footprint":
        """The smallest footprint that holds either."""
        return Footprint(max(self.itemsize, other.itemsize), self.axes | other.axes)


@dataclass(frozen=True, kw_only=True)
class ReductionWorkspace(Workspace):
    """What a reduction takes to halve its operand, by PyPTO's API reference."""

    axis: int
    itemsize: int
    is_sum: bool
    repeat_bytes: int
    alignment: int

    def bytes_for(self, tile: Shape) -> int:
        rows, row_bytes = math.prod(tile[:-1]), round_up(tile[-1] * self.itemsize, self.alignment)
        if self.axis < len(tile) - 1:
            length = tile[self.axis]
            return rows // length * -(-length // 2) * row_bytes if self.is_sum else 0
        if row_bytes <= self.repeat_bytes:
            return self.alignment
        return rows * self.repeat_bytes * max(1, row_bytes // (2 * self.repeat_bytes))


@dataclass(frozen=True)
class TileProgram:
    """Nodes in the chip's own ops. Each has the dtype that it really is computed in.

    A node with no footprint is a scalar: the host computes it once, and it takes no buffer.
    """

    rules: TileRules
    # The attribute of each is its window.
    loads: tuple[Node, ...]
    # Each after its arguments, with the rule by which the chip runs it.
    work: Mapping[Node, TileOp]
    stores: Mapping[Window, Node]
    footprints: Mapping[Node, Footprint]
    warnings: tuple[str, ...]

    def tiles_read(self, node: Node) -> tuple[Node, ...]:
        """The distinct arguments that are in buffers."""
        return tuple(arg for arg in dict.fromkeys(node.args) if arg in self.footprints)

    def worked_on(self, node: Node) -> Footprint:
        """The footprint by which an op's workspace is sized."""
        return self.footprints[node.args[0] if node.op == REDUCE else node]

    def scalar_nodes(self) -> list[Node]:
        used = (arg for node in self.work for arg in node.args if arg not in self.footprints)
        return topological_order(used)

    def scalar_values(self, inputs: Sequence[Array], evaluate: Evaluate) -> dict[Node, Array]:
        values: dict[Node, Array] = {}
        for node in self.scalar_nodes():
            if node.op == INPUT:
                values[node] = inputs[node.attribute]
            elif node.op == CONSTANT:
                values[node] = constant_value(node)[...]
            else:
                values[node] = evaluate(node, [values[arg] for arg in node.args])
        return values

    def is_high_precision(self, node: Node) -> bool:
        wanted = self.work[node].precision_flag and node.attribute != "fast"
        return wanted and self.rules.high_precision


def count_behind(node: Node) -> Node | None:
    """The count that a node is, or that it widens."""
    source = node.args[0] if node.op == CAST and node.dtype == INT64 else node
    return source if source.op == COUNT else None


def op_name(node: Node) -> str:
    return REDUCTION_NAMES[node.attribute.combine] if node.op == REDUCE else node.op


def buffer_dtype(dtype: DType, rules: TileRules) -> DType:
    return rules.codes if rules.codes is not None and dtype in FLOATS else dtype
