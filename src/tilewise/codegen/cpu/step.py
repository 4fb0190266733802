"""One step of a vector loop: several independent vectors, on the common paths alone."""

from collections.abc import Callable, Container, Sequence
from itertools import product

from tilewise.codegen.cpu.skipping import Skipping
from tilewise.codegen.cpu.width import loop_order, steps_only_idle
from tilewise.codegen.llvm.emitter import Emitter
from tilewise.ir.dtypes import BOOL, FLOATS
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node
from tilewise.ir.primitives import Primitive
from tilewise.passes.masking import masked_body

# How far the last copy is behind the first, as a share of the body. Measured on Zen 5.
_STAGGER = 0.5


def emit_step(
    emitter: Emitter, graph: Graph, streams: Container[Node], load: Callable[[Node, int], str]
) -> list[str]:
    """Give the emitter the outputs' values. `load(input, copy)` reads a vector of a stream.

    Returns conditions. If any holds, some lane needs a path that steps lack, and
    the step must be dropped.
    """
    order = [node for node in loop_order(graph) if not emitter.knows(node)]
    conditions = {node.args[0] for node in order if node.op == Primitive.RARE}
    copies = [emitter.fork(1) for _ in range(emitter.unroll)]

    def write(nodes: Sequence[Node], idle: Sequence[str]) -> None:
        for node, copy in _turns(nodes, len(copies)):
            own = copies[copy]
            if node.op == Primitive.RARE:
                own.values[node] = own.values[node.args[1]]
            elif node in streams:
                own.values[node] = [load(node, copy)]
            own.emit([node])
            if node in conditions:
                [holds] = own.values[node]
                if idle:  # What a mask keeps out is often just what is rare.
                    holds = own.function.value(f"or {own.vector(BOOL)} {holds}, {idle[copy]}")
                skipping.require(node, [holds])

    skipping = Skipping(copies, write)
    for node in graph.nodes:
        if node in conditions and node in emitter.values:
            skipping.require(node, emitter.values[node][:1])
    only_idle = steps_only_idle(graph, emitter.function.module.machine)
    skipping.emit(masked_body(graph, order), only_idle=only_idle)
    for node in graph.outputs:
        emitter.values[node] = [own.values[node][0] for own in copies]
    return [emitter.has_clear_lane(mask, bits) for bits, mask in skipping.kept.items()]


def emit_vector(emitter: Emitter, graph: Graph) -> None:
    """Give the emitter the outputs' values for one vector, whose rare lanes are mended."""
    body = masked_body(graph, [node for node in graph.nodes if not emitter.knows(node)])
    Skipping([emitter], lambda nodes, _: emitter.emit(nodes)).emit(body)


def _turns(order: Sequence[Node], copies: int) -> list[tuple[Node, int]]:
    """Each node of each copy.

    In lockstep, all copies would queue for the divider at once, and leave the other units idle.
    """
    divides = any(
        it.op in (Primitive.DIVIDE, Primitive.SQRT) and it.dtype in FLOATS for it in order
    )
    lag = _STAGGER * len(order) / copies if divides else 0
    turns = sorted(product(range(len(order)), range(copies)), key=lambda it: it[0] + it[1] * lag)
    return [(order[place], copy) for place, copy in turns]
