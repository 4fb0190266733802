"""A graph in what Triton has on Ascend: the chip's own math, no float64 and no uint32."""

from collections.abc import Sequence

from tilewise._errors import UnsupportedError
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, INT32, UINT32, UINT64, DType, Shape
from tilewise.ir.graph import Graph, subgraph
from tilewise.ir.node import CONSTANT, Node, constant, constant_value
from tilewise.ir.primitives import Primitive
from tilewise.ops.along.registry import AXIS_OPS, Form
from tilewise.ops.definitions import FILL_LIKE
from tilewise.ops.numerics.value import Value
from tilewise.ops.reductions.without_float64 import COMPOSITIONS
from tilewise.ops.registry import OPS
from tilewise.ops.traced import Traced, promote
from tilewise.passes.bind import bind_nodes
from tilewise.passes.decompose import graph_of
from tilewise.passes.expand import expand
from tilewise.targets.target import Target

# Those that Triton's guide for the chip lists.
NATIVE = ("exp", "log", "sin", "cos", "erf")
_LACKED = (FLOAT64, UINT32, UINT64)


def for_ascend(
    traced_function: TracedFunction, shapes: Sequence[Shape], chip: str, titles: dict[Graph, str]
) -> Graph:
    graph, precision = traced_function.graph, traced_function.precision
    pairs = zip(graph.inputs, traced_function.operands, strict=True)
    for node in (*(node for node, operand in pairs if not operand.weak), *graph.outputs):
        if node.dtype in _LACKED:
            raise UnsupportedError(
                f"Triton has no {node.dtype} on {chip}. Use a 32-bit or a signed type."
            )
    nodes = bind_nodes(graph, shapes, precision, COMPOSITIONS)
    bound = _in_float32(Graph(graph.inputs, tuple(nodes[node] for node in graph.outputs)))
    composed = bound.rewrite(lambda node, args: _composed(node.with_args(args), ()))
    primitives = _signed(expand(composed, precision, titles=titles, kept=NATIVE), titles)
    for node in primitives.nodes:
        if any(own.dtype in _LACKED for own in _with_callees(node)):
            what = (
                titles.get(node.attribute, "a conversion")
                if node.op == Primitive.CALL
                else "a conversion"
            )
            raise UnsupportedError(
                f"{what} needs float64 or an unsigned type here, which Triton lacks on {chip}. "
                "Write it with other ops."
            )
    return primitives


def ascend_warnings(traced_function: TracedFunction, target: Target) -> list[str]:
    """Where the chip promises less than Tilewise does."""
    nodes = [node for node in traced_function.graph.nodes if node.dtype in FLOATS]
    ops = dict.fromkeys(node.op for node in nodes if node.op in OPS and OPS[node.op].precise)
    along = [AXIS_OPS[node.op] for node in nodes if node.op in AXIS_OPS]
    sums = dict.fromkeys(op.title for op in along if op.approximates and op.form is not Form.SIZE)
    found = []
    if ops:
        found.append(
            f"On {target.name}, {', '.join(ops)} may use the chip's own math, "
            "which has no stated error."
        )
    if sums:
        found.append(f"{target.name} has no float64, so it takes float32 for {', '.join(sums)}.")
    for name in ops:
        rule = target.tiles and target.tiles.find(name, FLOAT32)
        if rule and rule.accurate_within:
            found.append(f"The chip's {name} is accurate only within ±{rule.accurate_within:,.0f}.")
    return found


def _with_callees(node: Node) -> list[Node]:
    inner = node.attribute.nodes if isinstance(node.attribute, Graph) else ()
    return [node, *(own for one in inner for own in _with_callees(one))]


def _in_float32(graph: Graph) -> Graph:
    """All that computes does so in float32, as 16-bit floats do on a CPU too."""

    def narrow(dtype: DType) -> DType:
        return FLOAT32 if dtype == FLOAT64 else dtype

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == CONSTANT and node.dtype == FLOAT64:
            return constant(constant_value(node), FLOAT32)
        if node.op in OPS and node.dtype in HALVES and all(arg.dtype in HALVES for arg in args):
            wide = tuple(promote(Traced(arg), FLOAT32) for arg in args)
            return promote(Traced(Node(node.op, FLOAT32, wide, node.attribute)), node.dtype)
        return Node(node.op, narrow(node.dtype), args, node.attribute)

    inputs = tuple(rule(node, ()) for node in graph.inputs)
    return Graph(inputs, graph.rewrite(rule).outputs)


def _needs_float64(node: Node) -> bool:
    alone = subgraph(list(dict.fromkeys(node.args)), [node])
    return any(
        own.dtype == FLOAT64 for one in expand(alone, "high").nodes for own in _with_callees(one)
    )


def _composed(node: Node, around: tuple[str, ...]) -> Node:
    """In the chip's own ops, where it approximates or its own expansion needs float64."""
    if node.op == FILL_LIKE:
        return node.args[0]
    if node.op not in OPS or node.op in (*NATIVE, *around) or node.args[-1].dtype != FLOAT32:
        return node
    if not (OPS[node.op].compositions and (OPS[node.op].precise or _needs_float64(node))):
        return node
    fixed = (arg if arg.op == CONSTANT else arg.dtype for arg in node.args)
    formula = graph_of(OPS[node.op].compositions[0], *fixed)
    inner = formula.rewrite(lambda own, args: _composed(own.with_args(args), (*around, node.op)))
    return inner.applied_to(node.args)[0]


def _signed(graph: Graph, titles: dict[Graph, str]) -> Graph:
    """uint32 serves only to hold bits, which int32 does as well."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        attribute, was_unsigned = node.attribute, bool(node.args) and node.args[0].dtype == UINT32
        if isinstance(attribute, Graph):
            attribute = _signed(attribute, titles)
            titles.setdefault(attribute, titles.get(node.attribute, "op"))
        if was_unsigned and node.op in (Primitive.LESS, Primitive.LESS_EQUAL):
            args = tuple((Value(arg) ^ -(2**31)).node for arg in args)
        is_widened = node.op == Primitive.CONVERT and (
            node.dtype.itemsize > 4 or node.dtype in FLOATS
        )
        if was_unsigned and (node.op == Primitive.DIVIDE or is_widened):
            return node
        made = Node(node.op, INT32 if node.dtype == UINT32 else node.dtype, args, attribute)
        if was_unsigned and node.op == Primitive.SHIFT_RIGHT:
            sign_bits = (Value(constant(-(2**31), INT32)) >> Value(args[1])) << 1
            return (Value(made) & ~sign_bits).node
        return made

    inputs = tuple(rule(node, ()) for node in graph.inputs)
    return Graph(inputs, graph.rewrite(rule).outputs)
