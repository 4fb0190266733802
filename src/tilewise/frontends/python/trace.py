"""Tracing: a Python function, called on stand-in values, leaves a graph of ops."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise.frontends.python.forms.refusals import MASKED_MESSAGE
from tilewise.ir.graph import Graph, subgraph, topological_order
from tilewise.ir.node import INPUT, Node
from tilewise.ops.guards import MASKED
from tilewise.ops.promotion import Operand
from tilewise.ops.traced import Traced, as_traced

MAX_NODES = 100_000


def too_many_nodes() -> UnsupportedError:
    return UnsupportedError(
        f"The kernel has too many nodes: the limit is {MAX_NODES:,}. Split it into several kernels."
    )


def as_results(returned: Any) -> tuple[Sequence[Any], bool]:
    """What a kernel's function returned, as a sequence, and whether it was one already."""
    several = isinstance(returned, tuple | list)
    results = returned if several else [returned]
    if not results or any(value is None for value in results):
        raise BadTypeError("The kernel returned nothing. Return a value, or a tuple of values.")
    return results, several


def trace(function: Callable[..., Any], operands: Sequence[Operand]) -> tuple[Graph, bool]:
    """The function's graph for these argument types, and whether it returned a tuple."""
    # Each trace has inputs of its own, or a value left from another would pass for one of them.
    inputs = [Node(INPUT, operand.dtype, attribute=object()) for operand in operands]
    result = function(
        *(Traced(node, operand.weak) for node, operand in zip(inputs, operands, strict=True))
    )
    results, several = as_results(result)
    outputs = [as_traced(value).node for value in results]
    nodes = topological_order(outputs, known=inputs)
    if any(node.op == INPUT for node in nodes):
        raise BadTypeError(
            "The kernel uses a value from inside another kernel, or from an earlier call. Pass "
            "it in as an argument, or make the inner function a plain one, without tw.kernel."
        )
    if any(node.op == MASKED for node in nodes):
        raise UnsupportedError(MASKED_MESSAGE)
    if len(nodes) > MAX_NODES:
        raise too_many_nodes()
    return subgraph(inputs, outputs), several
