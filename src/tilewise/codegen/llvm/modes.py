"""How a compiled loop reads each of its inputs."""

from collections.abc import Sequence
from enum import Enum

from tilewise.codegen.llvm.emitter import Emitter
from tilewise.ir.graph import Graph


class Mode(Enum):
    STREAM = "a value per element"
    UNIFORM = "one value for all elements"
    TABLE = "256 entries for LOOKUP"


def emit_invariants(
    emitter: Emitter, graph: Graph, modes: Sequence[Mode], addresses: Sequence[str]
) -> None:
    """Emit, ahead of the loop, all that is the same for every element."""
    needed = set(graph.nodes)
    streams = 0
    for position, (node, mode) in enumerate(zip(graph.inputs, modes, strict=True)):
        if mode is Mode.STREAM:
            streams |= 1 << position
        elif node in needed:
            bind = emitter.bind_uniform if mode is Mode.UNIFORM else emitter.bind_table
            bind(node, addresses[position])
    emitter.emit(node for node in graph.nodes if not graph.sources[node] & streams)
