"""The blocks of a model that change their type together, and what 16 bits cost each."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from tilewise.npu.check.placement import place
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.values import MOVING_OPS, holds_floats, operands
from tilewise.npu.legalize.proposals import Edit
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.quantize.schemes import largest_fixed_point
from tilewise.npu.simulation.cost import estimate_cost
from tilewise.npu.simulation.layers import Layers
from tilewise.npu.simulation.rounding import Rounding, Switch
from tilewise.targets.target import Target

# A conversion reads a byte and writes two for each element, or the other way round.
_BYTES_CONVERTED = 3

# The names of a block's nodes, and of those that they replaced.
Block: TypeAlias = frozenset[str | None]


@dataclass(frozen=True, eq=False)
class _Edge:
    """A tensor, which must be converted unless all of its blocks have one type."""

    blocks: frozenset[Block]
    cycles: float


class Blocks:
    """Of the model of a `rounding` that has not begun. `free` are those that may be widened."""

    def __init__(self, simulator: Simulator, rounding: Rounding, edits: Collection[Edit]) -> None:
        job, model, layers = simulator.job, rounding.model, rounding.layers
        nodes = [node for node in model.graph.all_nodes() if not layers.folding.folds(node)]
        nodes = [node for node in nodes if node.name not in layers.on_host]
        self._blocks = _join(nodes, layers, edits)
        self._readers = {node: list(node.successors()) for node in nodes}
        narrow, wide = job.deployment.widened(()), job.deployment.widened(self._blocks)
        lacking = [
            {found.node.name for found in place(model, deployment) if found.verdict.is_problem}
            for deployment in (narrow, wide)
        ]
        # A rewrite is made anew for its type. A node that a config gives 16 bits has them already.
        stuck = lacking[1] - lacking[0] - {node.name for edit in edits for node in edit.added}
        stuck |= {name for name, dtype in job.layer_types.items() if not dtype.endswith("8")}
        limit = largest_fixed_point(narrow.target.schemes[str(narrow.wide_dtype)])
        huge = {name for name, seen in rounding.seen.items() if max(map(abs, seen.range)) > limit}
        stuck |= {node.name for node in nodes if any(value.name in huge for value in node.outputs)}
        stuck |= {node.name for node in nodes if _must_be_narrow(node, rounding, narrow.target)}
        blocks = list(dict.fromkeys(self._blocks[node.name] for node in nodes))
        self.free = [block for block in blocks if block.isdisjoint(stuck)]

        before, after = (
            estimate_cost(model, rounding.shapes, each).cycles for each in (narrow, wide)
        )
        self.cycles = sum(cycles for name, cycles in before.items() if name not in lacking[0])
        self._extra = {
            block: sum(
                max(after.get(name, 0) - before.get(name, 0), 0) for name in sorted(block, key=str)
            )
            for block in blocks
        }
        self._edges: dict[Block, list[_Edge]] = defaultdict(list)
        per_element = _BYTES_CONVERTED / job.deployment.target.rates.bytes_per_cycle
        for node in nodes:
            for value in filter(holds_floats, node.outputs):
                ends = self.of([node, *value.consumers()])
                edge = _Edge(
                    frozenset(ends), per_element * math.prod(rounding.shapes.get(value.name, ()))
                )
                for block in ends:
                    self._edges[block].append(edge)

    def of(self, nodes: Iterable[ir.Node]) -> list[Block]:
        known = (self._blocks[node.name] for node in nodes if node.name in self._blocks)
        return list(dict.fromkeys(known))

    def around(self, switch: Switch) -> list[Block]:
        """Those that must all be wide for the rounding to go. A move hands its values on."""
        reached, waiting = dict.fromkeys(filter(None, [switch.node])), list(switch.readers)
        while waiting:
            if (node := waiting.pop()) not in reached:
                reached[node] = None
                waiting += self._readers.get(node, ()) if is_standard(node, *MOVING_OPS) else ()
        return self.of(reached)

    def neighbours(self, block: Block) -> set[Block]:
        return {block}.union(*(edge.blocks for edge in self._edges[block]))

    def price(self, wide: Container[Block], added: Collection[Block]) -> float:
        """The cycles that it costs to widen these blocks too."""
        cycles = sum(self._extra[block] for block in added)
        for edge in dict.fromkeys(edge for block in added for edge in self._edges[block]):
            was_converted = any(block in wide for block in edge.blocks)
            is_converted = any(block not in wide and block not in added for block in edge.blocks)
            cycles += edge.cycles * (is_converted - was_converted)
        return cycles


def _must_be_narrow(node: ir.Node, rounding: Rounding, target: Target) -> bool:
    if node.op_type not in target.toolchain.narrow_in_a_mix:
        return False
    floats = list(filter(holds_floats, (*operands(node), *node.outputs)))
    if node.op_type == "MatMul":
        return not any(map(rounding.layers.folding.is_constant, floats))
    channels = [rounding.shapes.get(value.name, ())[1:2] or (1,) for value in floats]
    return len(set(channels)) > 1 and any(size % target.rates.channel_block for (size,) in channels)


def _join(
    nodes: Sequence[ir.Node], layers: Layers, edits: Collection[Edit]
) -> dict[str | None, Block]:
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import, and only a mix needs it.

    groups: list[Sequence[ir.Node]] = [(*edit.nodes, *edit.added) for edit in edits]
    groups += layers.attentions
    running, replaced = set(layers.nodes), {node for edit in edits for node in edit.nodes}
    for node in nodes:
        for value in node.outputs:
            if value in layers.unrounded or node not in running:
                groups.append((node, *value.consumers()))
        if not any(map(holds_floats, node.outputs)):  # An ArgMax reads its floats as they come.
            givers = (value.producer() for value in operands(node) if holds_floats(value))
            groups.append((node, *filter(None, givers)))
    names = DisjointSet(node.name for node in nodes)
    for group in groups:
        members = [node.name for node in group if node.name in names or node in replaced]
        for name in members:
            names.add(name)
            names.merge(name, members[0])
    return {name: block for block in map(frozenset, names.subsets()) for name in block}
