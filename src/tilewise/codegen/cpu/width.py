"""How many elements one step of the vector loop takes, and in which order it works on them."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.codegen.llvm.lookup import shuffle_lanes
from tilewise.codegen.llvm.machine import Machine
from tilewise.ir.dtypes import BOOL
from tilewise.ir.graph import Graph, topological_order
from tilewise.ir.node import CONSTANT, Node
from tilewise.ir.primitives import SHORTHANDS, Column, Primitive
from tilewise.passes.masking import masked_body

# Where each value takes two, as when float32 is computed in float64.
_REGISTERS_OF_A_WIDENED_COPY = 5
_IDLE_COPIES = 4
# As a share of the body.
_MOST_UNMASKED = 1 / 8


class Width(NamedTuple):
    """`unroll` independent vectors, which hide each other's latency."""

    lanes: int
    unroll: int


def choose_width(graph: Graph, machine: Machine) -> Width:
    tuning = machine.tuning
    ops = {node.op for node in graph.nodes}
    widest = max(node.dtype.itemsize for node in graph.nodes)
    # Where float64 is only a step on the way, the narrower ends fill a register, and it takes two.
    is_all_wide = all(
        it.dtype.itemsize == 8 or it.dtype == BOOL for it in (*graph.inputs, *graph.outputs)
    )
    lane_bytes = widest if is_all_wide else min(widest, 4)
    lanes = tuning.vector_bytes // lane_bytes
    if Primitive.LOOKUP in ops and lane_bytes == 1:
        # The shuffles of one look-up are independent of each other already.
        return Width(shuffle_lanes(machine) or lanes, 1)
    if len(graph.nodes) > tuning.max_copied_nodes:
        return Width(lanes, _IDLE_COPIES if steps_only_idle(graph, machine) else 1)
    peak = _peak_registers(graph, lane_bytes, machine)
    fitting = int(tuning.register_pressure * tuning.vector_registers / peak)
    # Half as many lanes need twice the copies to fill a step.
    least = tuning.min_copies * (2 if lane_bytes == 8 else 1)
    most = tuning.max_copies
    if widest > lane_bytes:
        most = min(most, tuning.vector_registers // _REGISTERS_OF_A_WIDENED_COPY)
    unroll = min(max(least, fitting), max(most, tuning.min_copies))
    if any(isinstance(node.attribute, Column) for node in graph.nodes):
        # Each lane's place in the table takes an integer register, and those run out first.
        unroll = min(unroll, max(12 // lanes, tuning.min_copies))
    return Width(lanes, unroll)


def steps_only_idle(graph: Graph, machine: Machine) -> bool:
    """Whether steps serve only where no lane needs masked work, which is too long to copy.

    Single vectors do the rest, and a step that is dropped has cost little beside them.
    """
    if len(graph.nodes) <= machine.tuning.max_copied_nodes:
        return False
    order = [node for node in graph.nodes if node.op != CONSTANT]
    unmasked = sum(isinstance(item, Node) for item in masked_body(graph, order))
    return unmasked <= min(_MOST_UNMASKED * len(order), machine.tuning.max_copied_nodes)


def loop_order(graph: Graph) -> list[Node]:
    """Each node's deepest argument first, or the others would wait for it in registers.

    A rare path's condition still leads: those of all copies share one register.
    """
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        is_free = node.op in (CONSTANT, Primitive.BITCAST)
        depths[node] = max(map(depths.__getitem__, node.args), default=0) + (not is_free)

    def arguments(node: Node) -> Sequence[Node]:
        if node.op == Primitive.RARE:
            return node.args
        return sorted(node.args, key=depths.__getitem__, reverse=True)

    return topological_order(graph.outputs, arguments=arguments)


def _peak_registers(graph: Graph, lane_bytes: int, machine: Machine) -> int:
    """The most registers that one copy of the common path holds at once, constants aside."""
    live: set[Node] = set(graph.outputs)
    peak = 1
    for node in reversed(loop_order(graph)):
        peak = max(peak, sum(2 if value.dtype.itemsize > lane_bytes else 1 for value in live))
        if node not in live:
            continue
        live.remove(node)
        needed = node.args[1:2] if node.op == Primitive.RARE else node.args
        if node.op in SHORTHANDS:
            needed = node.args[:-1] if machine.has("avx512f") else node.args[-1:]
        live.update(arg for arg in needed if arg.op != CONSTANT)
    return peak
