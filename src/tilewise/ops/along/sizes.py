"""The shapes and ranks of a graph's nodes, and sizes as numbers inside a kernel.

A size is a node, so one graph serves every shape. Slices and new shapes take sizes as operands.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.ir.axes import ADDRESS, CONCAT, GATHER, IOTA, REDUCE, SCAN, VIEW, Iota
from tilewise.ir.dtypes import INT64, Shape
from tilewise.ir.graph import Graph, topological_order
from tilewise.ir.node import CONSTANT, INPUT, Node, constant_value
from tilewise.ir.shapes import broadcast_shape
from tilewise.ir.symbols import Size
from tilewise.ops.along.registry import AXIS_OPS, AxisOp, Form, along, arguments_of, register
from tilewise.ops.along.rows import BadAxisError, Rows, kept_shape
from tilewise.ops.guards import SIZE_OPS
from tilewise.ops.registry import DEFAULT_PRECISION, OPS
from tilewise.ops.traced import Traced

SIZE = "shape"

_ON_SYMBOLS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "floor_divide": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "minimum": min,
    "maximum": max,
}


def size(x: Traced, axis: int | None = None) -> Traced:
    """Along an axis, or in all. Like a Python integer, it has no say in a result's dtype."""
    return along(SIZE, x, axes=None if axis is None else (axis,))


def _count(rows: Rows) -> Any:
    return math.prod(rows.shape[axis] for axis in rows.axes)


register(
    AxisOp(
        SIZE,
        lambda rows, _: Traced(Node(IOTA, INT64, attribute=Iota(_count(rows)))),
        form=Form.SIZE,
        rule=lambda _: INT64,
    )
)
SIZE_OPS.add(SIZE)


def down_to_sizes(node: Node) -> list[Node]:
    return topological_order([node], arguments=lambda it: () if it.op == SIZE else it.args)


def rows_of(node: Node, shapes: Mapping[Node, Shape]) -> Rows:
    """One use of an op along axes, given the shapes of the nodes before it."""
    op = AXIS_OPS[node.op]
    given = [shapes[arg] for arg in node.args[: op.arrays]]
    numbers = (number_of(arg, shapes) for arg in node.args[len(given) :])
    axes = op.axes(node.attribute, len(given[0]))
    if node.op == SIZE and node.attribute.axes and not axes:
        raise BadAxisError(node.attribute.axes[0], 0, SIZE)
    return Rows(given, axes, DEFAULT_PRECISION, arguments_of(node.attribute.how, numbers))


def number_of(root: Node, shapes: Mapping[Node, Shape]) -> int:
    """The value of a node that is computed from sizes and constants."""
    values: dict[Node, Any] = {}
    for node in down_to_sizes(root):
        if node.op == SIZE:
            count = _count(rows_of(node, shapes))
            values[node] = count if isinstance(count, Size) else np.asarray(int(count))
        elif node.op == CONSTANT:
            values[node] = np.asarray(constant_value(node))
        else:
            values[node] = _computed(node, [values[arg] for arg in node.args])
    number: int = _unwrapped(values[root])
    return number


def _unwrapped(value: Any) -> Any:
    return value if isinstance(value, Size) else int(value)


def _computed(node: Node, operands: Sequence[Any]) -> Any:
    """Symbols stay symbols through integer arithmetic. Anything else needs their values."""
    is_integer = all(own.dtype == INT64 for own in (node, *node.args))
    if is_integer and node.op in _ON_SYMBOLS and any(isinstance(one, Size) for one in operands):
        value = _ON_SYMBOLS[node.op](*map(_unwrapped, operands))
        return value if isinstance(value, Size) else np.asarray(value)
    convert: Any = OPS[node.op].reference if node.op in OPS else np.asarray
    with np.errstate(all="ignore"):
        value = convert(*(np.int64(int(one)) if isinstance(one, Size) else one for one in operands))
    return np.asarray(value).astype(node.dtype)


def node_shapes(
    graph: Graph, shapes: Sequence[Any], broadcast: Callable[[Sequence[Any]], Any] = broadcast_shape
) -> dict[Node, Shape]:
    """Of a graph before or after binding, given its inputs' shapes.

    After binding, a node may be smaller than the op that it stands for, to which it broadcasts.
    """
    return shapes_of(graph.nodes, dict(zip(graph.inputs, shapes, strict=False)), broadcast)


def shapes_of(
    nodes: Iterable[Node],
    known: dict[Node, Any],
    broadcast: Callable[[Sequence[Any]], Any] = broadcast_shape,
) -> dict[Node, Shape]:
    """`known` has at least the inputs' shapes, and gets the others."""
    for node in nodes:
        if node in known:
            continue
        if node.op in AXIS_OPS:
            op, rows = AXIS_OPS[node.op], rows_of(node, known)
            known[node] = op.measure(rows) if op.measure else op.shape(node.attribute, rows.shapes)
        elif node.op == REDUCE:
            known[node] = kept_shape(node.attribute.shape, [node.attribute.axis])
        elif node.op in (VIEW, ADDRESS):
            known[node] = node.attribute.least_shape(known[node.args[0]])
        elif node.op == GATHER:
            known[node] = node.attribute.view.shape
        elif node.op in (IOTA, CONCAT, SCAN):
            known[node] = node.attribute.shape
        else:
            ranked = [known[arg] for arg in node.args if len(known[arg])]
            known[node] = broadcast(ranked) if len(ranked) > 1 else next(iter(ranked), ())
    return known


def ranks_of(nodes: Iterable[Node], inputs: Mapping[Node, int]) -> dict[Node, int]:
    """Before binding. They follow from the inputs' ranks alone."""
    found: dict[Node, int] = {}
    for node in nodes:
        given = [found[arg] for arg in node.args]
        if node.op not in AXIS_OPS:
            found[node] = inputs[node] if node.op == INPUT else max(given, default=0)
        elif (op := AXIS_OPS[node.op]).rank:
            arguments = arguments_of(node.attribute.how, (0 for _ in node.args))
            found[node] = max(0, op.rank(given, len(node.attribute.axes), *arguments))
        else:
            found[node] = len(op.shape(node.attribute, [(1,) * rank for rank in given]))
    return found
