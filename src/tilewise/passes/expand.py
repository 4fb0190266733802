"""Expansion: a graph of ops becomes a graph of primitives."""

from collections.abc import Container, Iterable
from functools import lru_cache

from tilewise._errors import UnsupportedError
from tilewise.ir.axes import SHAPED
from tilewise.ir.dtypes import DType, carrier
from tilewise.ir.graph import Graph
from tilewise.ir.node import CONSTANT, INPUT, Node
from tilewise.ir.primitives import Primitive
from tilewise.ops.numerics.rounding import convert, narrow, widen
from tilewise.ops.numerics.value import Value, subroutine
from tilewise.ops.registry import OPS, Goal, Precision
from tilewise.ops.traced import CAST, PROMOTE, REINTERPRET
from tilewise.passes.byte_division import byte_quotient
from tilewise.passes.reciprocals import by_reciprocal

# Past this many nodes of long expansions, each op is compiled once and called, not copied in.
_MOST_INLINED = 1000
_LONG_EXPANSION = 12


def expand(
    graph: Graph,
    precision: Precision,
    scalars: Iterable[Node] = (),
    titles: dict[Graph, str] | None = None,
    kept: Container[str] = (),
) -> Graph:
    """Inputs are widened once, and outputs rounded once, to the dtypes that they are stored in.

    `scalars` are the inputs that are Python's numbers. For source code that people read, each
    long op is a call, whose name goes into `titles`. The ops of `kept` stay as they are.
    """
    inlined, numbers = 0, set(scalars)
    for node in graph.nodes:
        if node.op not in (INPUT, *SHAPED) and numbers.issuperset(node.args):
            numbers.add(node)

    def expand_node(node: Node, args: tuple[Node, ...]) -> Node:
        nonlocal inlined
        if node.op in (INPUT, CONSTANT):
            return widen(Value(node)).node
        if node.op in SHAPED or node.op in kept:
            return Node(node.op, carrier(node.dtype), args, node.attribute)
        if node.op == PROMOTE:
            return convert(Value(*args), carrier(node.dtype), "rint").node
        if node.op == CAST:
            return convert(Value(*args), node.dtype, node.attribute).node
        if node.op == REINTERPRET:
            return widen(narrow(Value(*args), node.args[0].dtype).view(node.dtype)).node
        if node.op == "divide" and (quotient := byte_quotient(*args)):
            return quotient
        goal = Goal(node.attribute or precision, node.dtype)
        is_loose = (node.op, goal.precision) == ("divide", "fast") and node not in numbers
        if is_loose and node.args[1] in numbers:
            return by_reciprocal(*map(Value, args)).node
        fixed = tuple(arg if arg.op == CONSTANT else arg.dtype for arg in args)
        expansion = _expansion(node.op, goal, fixed)
        variables = tuple(arg for arg in args if arg.op != CONSTANT)
        if len(expansion.nodes) > _LONG_EXPANSION:
            inlined += len(expansion.nodes)
            if titles is not None:
                titles[expansion] = node.op
            if inlined > _MOST_INLINED or (titles is not None and variables):
                return Node(Primitive.CALL, carrier(node.dtype), variables, expansion)
        return expansion.applied_to(variables)[0]

    carried = graph.rewrite(expand_node).outputs
    stored = (
        narrow(Value(new), old.dtype) for new, old in zip(carried, graph.outputs, strict=True)
    )
    return Graph(graph.inputs, tuple(value.node for value in stored))


@lru_cache(maxsize=512)
def _expansion(name: str, goal: Goal, operands: tuple[Node | DType, ...]) -> Graph:
    """An op as a function of the operands that aren't constant, which are given as dtypes."""

    def call(*variables: Value) -> Value:
        remaining = iter(variables)
        values = [Value(it) if isinstance(it, Node) else next(remaining) for it in operands]
        return OPS[name].expand(goal, *values)

    try:
        return subroutine(call, *(it for it in operands if not isinstance(it, Node)))
    except UnsupportedError as error:
        raise UnsupportedError(f"{name} {error}") from None
