"""Groups of nodes that exporters write for one op."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of
from tilewise.npu.check.constants import constant_scalar, constant_value, is_standard

# A name stands for any value, a number for that constant, and (op, *inputs) for a node.
Pattern: TypeAlias = "str | float | tuple[Pattern, ...]"

COMMUTATIVE = ("Add", "Mul", "Max", "Min")
# What PyTorch writes, and what a rewrite emits for a toolchain to fuse.
USUAL_GELU = "(x*(Erf(x/1.414214)+1))*0.5"

# Exporters write √2 with six digits or more, unless the type holds fewer.
_NARROW_TOLERANCE = {ir.DataType.FLOAT16: 5e-4, ir.DataType.BFLOAT16: 4e-3}
_TOLERANCE = 1e-5
_SCALARS = ("epsilon", "low", "high")
_CORES = ("Sin", "Erf", "Exp", "Sqrt")
_SIGNS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Pow": "^"}


@dataclass(frozen=True)
class Match:
    """The nodes of a pattern, the last of which gives its result, and its named values."""

    nodes: tuple[ir.Node, ...]
    values: Mapping[str, ir.Value]

    @property
    def core(self) -> ir.Node:
        """The node that a verdict on the group goes to, and whose rewrite would break it up."""
        return next((node for node in self.nodes if node.op_type in _CORES), self.nodes[-1])

    @property
    def form(self) -> str:
        """The formula just as the model has it.

        Rockchip's fusion hangs on the order of operands and of nodes, and on the digits of √2.
        """
        names = {value: name for name, value in self.values.items()}
        visited: dict[ir.Node, None] = {}

        def write(value: ir.Value | None, nested: bool) -> str:
            node = value and value.producer()
            if value in names:
                return names[value]
            if node is None or node not in self.nodes:
                return f"{constant_scalar(value):.7g}"
            if node.op_type in _SIGNS:
                text = _SIGNS[node.op_type].join(write(operand, True) for operand in node.inputs)
                text = f"({text})" if nested else text
            else:
                operands = node.inputs[: 2 if node.op_type in COMMUTATIVE else 1]
                text = f"{node.op_type}({','.join(write(it, False) for it in operands)})"
            visited[node] = None
            return text

        formula = write(self.nodes[-1].outputs[0], False)
        readers = [node for node in self.values["x"].consumers() if node in visited]
        in_order = readers == [node for node in visited if node in readers]
        return formula if in_order else f"{formula},reordered"


def _gelu_trees() -> Iterator[Pattern]:
    for scaled in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))):
        gate = ("Add", ("Erf", scaled), 1.0)
        for halve, by in (("Mul", 0.5), ("Div", 2.0)):
            yield (halve, ("Mul", "x", gate), by)
            yield ("Mul", "x", (halve, gate, by))
            yield ("Mul", (halve, "x", by), gate)


def _squares(value: Pattern) -> tuple[Pattern, ...]:
    return ("Pow", value, 2.0), ("Mul", value, value)


def _normalized(value: Pattern, reduction: str = "ReduceMean") -> Iterator[Pattern]:
    for square in _squares(value):
        for power in (("Add", (reduction, square), "epsilon"), (reduction, square)):
            spread = ("Sqrt", power)
            yield ("Div", value, spread)
            yield ("Div", value, ("Pow", power, 0.5))
            yield ("Mul", value, ("Div", 1.0, spread))
            yield ("Mul", value, ("Reciprocal", spread))
            yield ("Mul", value, ("Pow", power, -0.5))


def _unit_length_trees() -> Iterator[Pattern]:
    yield from _normalized("x", "ReduceSum")
    yield ("Div", "x", ("ReduceL2", "x"))
    yield ("Div", "x", ("Expand", ("Clip", ("ReduceL2", "x"))))  # PyTorch's normalize


def _snake_trees() -> Iterator[Pattern]:
    for square in _squares(("Sin", ("Mul", "x", "alpha"))):
        yield ("Add", "x", ("Mul", square, "gain"))
        yield ("Add", "x", ("Div", square, "gain"))


_SOFTPLUS = ("Log", ("Add", ("Exp", "x"), 1.0))

TREES: dict[str, list[Pattern]] = {
    "Gelu": list(_gelu_trees()),
    "LayerNormalization": list(_normalized(("Sub", "x", ("ReduceMean", "x")))),
    "RMSNormalization": list(_normalized("x")),
    "LpNormalization": list(_unit_length_trees()),
    "Snake": list(_snake_trees()),
    "Softmax": [("Div", ("Exp", "x"), ("ReduceSum", ("Exp", "x")))],
    "Mish": [("Mul", "x", ("Tanh", inner)) for inner in (("Softplus", "x"), _SOFTPLUS)],
    "Softplus": [_SOFTPLUS],
    "Swish": [("Mul", "x", ("Sigmoid", "x"))],
    "Clip": [("Min", ("Max", "x", "low"), "high"), ("Max", ("Min", "x", "high"), "low")],
}


def match_at(last: ir.Node, pattern: str) -> Match | None:
    """The pattern that ends at this node, if nothing outside it reads the values on the way."""
    for tree in TREES[pattern] if last.outputs else ():
        for found in _match(tree, last.outputs[0], Match((), {})):
            nodes = tuple(dict.fromkeys(found.nodes))
            closed = all(_stays_inside(node, nodes) for node in nodes[:-1])
            if closed and (pattern != "Softmax" or _sums_one_axis(nodes)):
                return Match(nodes, found.values)
    return None


def gelu_around(erf: ir.Node) -> Match | None:
    """The GELU of which this node is the Erf."""
    last = erf
    for _ in range(3 if is_standard(erf, "Erf") else 0):
        users = last.outputs[0].consumers()
        if len(users) != 1 or not users[0].outputs:
            break
        last = users[0]
        if (found := match_at(last, "Gelu")) is not None and erf in found.nodes:
            return found
    return None


def _sums_one_axis(nodes: tuple[ir.Node, ...]) -> bool:
    total = next(node for node in nodes if node.op_type == "ReduceSum")
    axes = constant_value(total.inputs[1]) if total.inputs[1:] else attributes_of(total).get("axes")
    return axes is not None and len(axes) == 1


def _stays_inside(node: ir.Node, nodes: tuple[ir.Node, ...]) -> bool:
    value = node.outputs[0]
    return not value.is_graph_output() and all(user in nodes for user in value.consumers())


def _match(tree: Pattern, value: ir.Value | None, so_far: Match) -> Iterator[Match]:
    if value is None:
        return
    if isinstance(tree, str):
        fits = tree not in _SCALARS or constant_scalar(value) is not None
        if fits and so_far.values.get(tree, value) is value:
            yield Match(so_far.nodes, {**so_far.values, tree: value})
    elif isinstance(tree, tuple):
        node = value.producer()
        if node is not None and is_standard(node, str(tree[0])) and _is_plain(node):
            for found in _match_inputs(tree[1:], node, so_far):
                yield Match((*found.nodes, node), found.values)
    elif (number := constant_scalar(value)) is not None:
        narrow = _NARROW_TOLERANCE.get(value.dtype or ir.DataType.FLOAT)
        if math.isclose(number, tree, rel_tol=narrow or _TOLERANCE):
            yield so_far


def _is_plain(node: ir.Node) -> bool:
    """A reduction that drops its axis broadcasts otherwise, and Max takes any number of inputs."""
    keeps = node.attributes.get_int("keepdims", 1)
    return bool(keeps) and (node.op_type not in COMMUTATIVE or len(node.inputs) == 2)


def _match_inputs(trees: tuple[Pattern, ...], node: ir.Node, so_far: Match) -> Iterator[Match]:
    inputs = tuple(node.inputs[: len(trees)])
    if len(inputs) < len(trees):
        return
    if len(trees) == 1:
        yield from _match(trees[0], inputs[0], so_far)
        return
    for left, right in (inputs, inputs[::-1]) if node.op_type in COMMUTATIVE else (inputs,):
        for found in _match(trees[0], left, so_far):
            yield from _match(trees[1], right, found)
