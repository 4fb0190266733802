"""Several vector loops in one module, as an exported object or a listing needs them."""

from collections.abc import Sequence

from tilewise.backends.cpu.loop import LOOP_NAME, loop_module
from tilewise.backends.llvm.builder import Module
from tilewise.backends.llvm.modes import Mode
from tilewise.ir.graph import Graph

# Every symbol that a loop's own module defines starts like this.
_OWN_PREFIX = "@tilewise_"


def add_loop(module: Module, graph: Graph, modes: Sequence[Mode], linkage: str = "") -> str:
    """Add a loop under new names, which no C identifier can equal. Returns its symbol."""
    own = loop_module(graph, modes, module.machine, linkage=linkage)
    prefix = f"@tilewise{len(module.preamble)}."
    for text in (*own.preamble, *(function.text() for function in own.functions)):
        module.preamble[text.replace(_OWN_PREFIX, prefix)] = None
    return f"@{LOOP_NAME}".replace(_OWN_PREFIX, prefix)
