"""The tile program: what a core does to each tile, before it is ordered or given addresses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilewise.ir.dtypes import FLOATS, Array, DType, Shape
from tilewise.ir.graph import topological_order
from tilewise.ir.node import CONSTANT, INPUT, Node, constant_value
from tilewise.targets.tile_rules import TileOp, TileRules, round_up

# Spreads a scalar, or a tile that spans fewer axes, over the axes in its attribute.
FILL = "fill"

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


@dataclass(frozen=True)
class TileProgram:
    """Nodes in the chip's own ops. Each has the dtype that it really is computed in.

    A node with no footprint is a scalar: the host computes it once, and it takes no buffer.
    """

    rules: TileRules
    loads: tuple[Node, ...]
    # Each after its arguments, with the rule by which the chip runs it.
    work: Mapping[Node, TileOp]
    # By the output's position.
    stores: Mapping[int, Node]
    # Outputs that are an input, through hub: the position of each, and that input's.
    aliases: Mapping[int, int]
    footprints: Mapping[Node, Footprint]
    warnings: tuple[str, ...]

    def tiles_read(self, node: Node) -> tuple[Node, ...]:
        """The distinct arguments that are in buffers."""
        return tuple(arg for arg in dict.fromkeys(node.args) if arg in self.footprints)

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


def buffer_dtype(dtype: DType, rules: TileRules) -> DType:
    return rules.codes if rules.codes is not None and dtype in FLOATS else dtype
